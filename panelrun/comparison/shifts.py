"""The difference between two runs' figures, its interval, and whether a change can be claimed."""

import math
from collections.abc import Sequence

from panelrun.analysis.estimators.base import Row
from panelrun.analysis.estimators.corrections import adjust
from panelrun.analysis.estimators.student import t_95, t_from_interval
from panelrun.comparison.results import ComparedRow, Figure

LEVEL = 0.05
METHOD = (
    "Both runs' raw replies were read by the first run's parser and analysis. A difference is new minus old. Its 95% "
    "interval combines the two runs' own intervals as independent (MOVER; for Wilson's intervals, Newcombe's "
    "method). A row has changed only if its p, read off that interval, is under 0.05 after Holm's correction over "
    "all rows that have one. No change shown does not mean that there is none. Where either run has no interval or "
    "standard error, the difference is as measured, and nothing is claimed. A pooled row uses, on both sides, only the "
    "models that answered in both runs."
)


def judge(rows: Sequence[ComparedRow]) -> None:
    """Fills in each row's difference and conclusion."""
    for row in rows:
        _subtract(row)
    tests = [Row(row.term, p=row.p) for row in rows]
    adjust(tests, "holm")
    for row, test in zip(rows, tests, strict=True):
        if isinstance(adjusted := test.extra["p_adjusted"], float):
            row.p_adjusted, row.conclusion = adjusted, "changed" if adjusted < LEVEL else "no change shown"


def _subtract(row: ComparedRow) -> None:
    old, new = row.old, row.new
    if any(side and side.withheld for side in (old, new)):
        row.conclusion = "withheld"
    if old is None or new is None or old.value is None or new.value is None:
        return
    row.difference = new.value - old.value
    if row.conclusion == "withheld":
        return
    row.conclusion = "as measured"
    before, after = _arms(old), _arms(new)
    if before and after:
        row.low = row.difference - math.hypot(after[0], before[1])
        row.high = row.difference + math.hypot(after[1], before[0])
        # The smaller of the two is safe whatever the ratio of the variances.
        df = min(old.df or math.inf, new.df or math.inf)
        _, row.p = t_from_interval(row.difference, 0.0, row.low, row.high, df) if row.difference else (0.0, 1.0)


def _arms(figure: Figure) -> tuple[float, float] | None:
    """How far its 95% interval reaches down and up."""
    value, low, high = figure.value, figure.low, figure.high
    if value is not None and low is not None and high is not None:
        return (value - low, high - value) if low <= value <= high and low < high else None
    if figure.se is not None and figure.se > 0 and (figure.df is None or figure.df > 0):
        arm = figure.se * t_95(figure.df or math.inf)
        return arm, arm
    return None
