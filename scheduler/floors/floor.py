"""One floor's count of replies in each stratum, and whether it can still be met."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from panelrun.analysis.results import Labels
from panelrun.readings import Reading
from panelrun.scheduler.floors.crossings import Counts, model_lines
from panelrun.scheduler.floors.upper_bound import Evidence
from panelrun.trials.trials import StageTrials, Trial

# A stratum with no usable reply at all is reported as an outage, which the first few replies cannot show.
REPLIES_FOR_OUTAGE = 20
FAILURES_FOR_WORRY = 4

FailureKind = tuple[str, str | None]  # status and reason


@dataclass
class Stratum:
    labels: Labels
    cells: list[int] = field(default_factory=list)
    at_most: int = 0  # planned calls; in a later stage, an upper bound
    ok: int = 0
    failed: int = 0  # only by what the model replied
    kinds: Counter[FailureKind] = field(default_factory=Counter)
    examples: dict[FailureKind, Reading] = field(default_factory=dict)

    @property
    def replies(self) -> int:
        return self.ok + self.failed


class Floor:
    """A cell is a stratum's calls to one model, after one line of ancestors' models. Each goes at its own pace."""

    def __init__(self, gate: str, share: float, trials: StageTrials, of_crossing: Counts, labels: list[Labels]) -> None:
        self.gate, self.share, self.trials, self.of_crossing = gate, share, trials, of_crossing
        self.strata = [Stratum(each) for each in labels]
        self.missed: set[int] = set()  # by arithmetic
        self.doubted: set[int] = set()  # by the test
        self.unjudged: set[int] = set()  # with news since they were last judged
        self._at_risk: set[int] = set()
        self._exact = Fraction(str(share))
        lines = model_lines(trials)
        width = int(lines.max()) + 1
        keys, self._cell_of = np.unique(of_crossing.astype(np.int64) * width + lines, return_inverse=True)
        self._cell_at = self._cell_of.data  # quicker than NumPy for one at a time
        self._stratum_of: list[int] = (keys // width).tolist()
        self._evidence = [Evidence() for _ in keys]
        self._cell_at_most = [0] * len(keys)
        self._cell_failed = [0] * len(keys)
        self._looked_at: set[int] = set()
        for cell, stratum in enumerate(self._stratum_of):
            if stratum >= 0:
                self.strata[stratum].cells.append(cell)

    @property
    def cells(self) -> int:
        return sum(len(stratum.cells) for stratum in self.strata)

    @property
    def is_at_risk(self) -> bool:
        """Some stratum is under the floor so far, and is neither missed nor doubted yet."""
        return not self._at_risk <= self.missed | self.doubted

    def plan(self, at_most: Counts) -> None:
        self._cell_at_most = np.bincount(self._cell_of, at_most).astype(np.int64).tolist()
        for number, stratum in enumerate(self.strata):
            before, stratum.at_most = stratum.at_most, sum(self._cell_at_most[cell] for cell in stratum.cells)
            if stratum.failed and stratum.at_most != before:
                self.unjudged.add(number)

    def let_out(self, trial: Trial) -> None:
        self._evidence[self._cell_at[trial.crossing]].let_out(trial.number, self._parent_row(trial))

    def landed(self, trial: Trial, reading: Reading) -> None:
        cell, failed = self._cell_at[trial.crossing], reading.answered and reading.status != "ok"
        self._evidence[cell].landed(trial.number, self._parent_row(trial), failed=failed)
        if (number := self._stratum_of[cell]) < 0 or not reading.answered:
            return
        stratum = self.strata[number]
        if failed:
            stratum.failed += 1
            self._cell_failed[cell] += 1
            stratum.kinds[reading.status, reading.reason] += 1
            stratum.examples.setdefault((reading.status, reading.reason), reading)
        else:
            stratum.ok += 1
        if stratum.ok >= self.share * stratum.replies:
            self._at_risk.discard(number)
            return
        self.unjudged.add(number)
        if stratum.failed >= FAILURES_FOR_WORRY:
            self._at_risk.add(number)

    def judge(self, alpha: float | None) -> bool:
        """True if another stratum is missed or doubted. `alpha` is for each cell; with none, there is no test."""
        before = len(self.missed), len(self.doubted)
        for number in self.unjudged - self.missed:
            if self._is_missed(self.strata[number]):
                self.missed.add(number)
            elif alpha and number not in self.doubted and self._is_doubted(number, alpha):
                self.doubted.add(number)
        self.unjudged.clear()
        return before != (len(self.missed), len(self.doubted))

    def _is_missed(self, stratum: Stratum) -> bool:
        can_be_met = stratum.at_most - stratum.failed >= self._exact * stratum.at_most
        return not can_be_met and (stratum.ok > 0 or stratum.replies >= min(REPLIES_FOR_OUTAGE, stratum.at_most))

    def _is_doubted(self, number: int, alpha: float) -> bool:
        stratum = self.strata[number]
        if stratum.ok >= self.share * min(stratum.replies, stratum.at_most):
            return False

        def falls_short(shares: list[float]) -> bool:
            planned = [(self._cell_at_most[cell], self._cell_failed[cell]) for cell in stratum.cells]
            best = sum(min(share * most, most - failed) for share, (most, failed) in zip(shares, planned, strict=True))
            return best < self.share * stratum.at_most

        evidence = [self._evidence[cell] for cell in stratum.cells]
        # The first look skips the hint, so that a resumed run finds again what paused it.
        is_worth_a_look = number not in self._looked_at or falls_short([each.as_arrived(alpha) for each in evidence])
        self._looked_at.add(number)
        return is_worth_a_look and falls_short([each.as_sent(alpha, self.share) for each in evidence])

    def _parent_row(self, trial: Trial) -> int | None:
        return trial.origin.row if self.trials.parent else None
