"""Corrections for testing several rows of one estimate."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from panelrun.analysis.estimators.base import Row
from panelrun.analysis.estimators.columns import Floats


def adjust(rows: Sequence[Row], method: Literal["holm", "bh"]) -> None:
    """Correct each row's p. The family is the rows that have one, as in R's `p.adjust`."""
    mark_unadjusted(rows)
    if tested := [row for row in rows if row.p is not None]:
        p = np.array([row.p for row in tested], dtype=np.float64)
        for row, adjusted in zip(tested, (_holm if method == "holm" else _bh)(p).tolist(), strict=True):
            row.p = row.extra["p_adjusted"] = adjusted


def mark_unadjusted(rows: Sequence[Row]) -> None:
    for row in rows:
        row.extra |= {"p_adjusted": None, "p_unadjusted": row.p}


def _holm(p: Floats) -> Floats:
    """Holm (1979)."""
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)), 1)
    return adjusted


def _bh(p: Floats) -> Floats:
    """Benjamini and Hochberg (1995)."""
    from scipy.stats import false_discovery_control

    return np.atleast_1d(false_discovery_control(p))
