"""The study file's `sequential:` key."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, Tag, model_validator

from panelrun.study.base import Count, Positive, Spec, Text, by_shape

MOST_LOOKS = 50
Spending = Literal["obrien_fleming", "pocock", "none"]
Looks = Annotated[
    Annotated[int, Field(strict=True, ge=2, le=MOST_LOOKS), Tag("<count>")]
    | Annotated[list[Count], Field(min_length=1, max_length=MOST_LOOKS), Tag("<clusters>")],
    by_shape({list: "<clusters>"}, "<count>"),
]


class Sequential(Spec):
    """Looks at one estimate while the run collects, and the rules by which they end it."""

    estimate: Text
    looks: Looks = 10  # how many, or after how many clusters
    spending: Spending = "obrien_fleming"
    futility: Annotated[Positive, Field(le=0.5)] | None = None  # stop once a significant end is less likely than this
    precision: Positive | None = None  # stop once half the interval is no wider

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if isinstance(self.looks, list) and any(later <= earlier for earlier, later in pairwise(self.looks)):
            raise ValueError("list the `looks` as rising numbers of clusters, as in [100, 300, 600]")
        if self.spending == "none" and (self.futility or not self.precision):
            raise ValueError("`spending: none` tests nothing, so it takes a `precision` and no `futility`")
        return self
