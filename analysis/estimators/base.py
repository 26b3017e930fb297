"""What every estimator takes and returns."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

# Text is an object array. Null is None, NaN or a masked entry.
Columns: TypeAlias = Mapping[str, NDArray[Any]]
Scalar: TypeAlias = str | int | float | bool | None
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]


class Row(msgspec.Struct):
    """One tidy row. A figure that does not apply or is undefined is None, never 0 or NaN; `reason` says why."""

    term: str
    estimate: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    statistic: float | None = None
    p: float | None = None
    n: int | None = None
    reason: str | None = None
    by: dict[str, Scalar] = {}
    extra: dict[str, Scalar] = {}
    null: float | None = None  # the value that `p` tests, where that is known
    limits: tuple[float, float] = (-np.inf, np.inf)  # of the scale, which no interval passes
