"""An upper bound on the share of usable replies that stays valid however often it is looked at."""

import math

import numpy as np


def share_at_most(usable: int, replies: int, alpha: float) -> float:
    """The top of Robbins's (1970) confidence sequence. The chance that it is ever below the true share is `alpha`."""
    failed = replies - usable
    if not failed:
        return 1.0
    # A share is ruled out once its likelihood is under `alpha` times the mean likelihood of all shares.
    least = math.log(alpha) + math.lgamma(usable + 1) + math.lgamma(failed + 1) - math.lgamma(replies + 2)
    low, high = usable / replies, 1.0
    for _ in range(16):
        share = (low + high) / 2
        if usable * math.log(share) + failed * math.log1p(-share) > least:
            low = share
        else:
            high = share
    return high


class Evidence:
    """One model's replies in one stratum, in the order in which their calls were let out.

    Refusals tend to come back sooner than answers, so the order of arrival would make a model look worse than it is.
    Here a call counts as usable until it is known not to be, which can only weaken the case against the model.
    """

    __slots__ = ("_failed", "_last_row", "_places", "failures", "replies")

    def __init__(self) -> None:
        self.replies = self.failures = 0
        self._failed = bytearray()
        self._places: dict[int, int | None] = {}  # by trial, of the calls that are out
        self._last_row: int | None = None

    def let_out(self, trial: int, parent_row: int | None) -> None:
        if trial in self._places:
            return  # a dialogue's next turn
        # Calls about one parent's reply go out together and tend to fail together, so only the first is evidence.
        if parent_row is not None and parent_row == self._last_row:
            self._places[trial] = None
        else:
            self._places[trial], self._last_row = len(self._failed), parent_row
            self._failed.append(0)

    def landed(self, trial: int, parent_row: int | None, *, failed: bool) -> None:
        self.let_out(trial, parent_row)  # one from an earlier sitting has not been
        if (place := self._places.pop(trial)) is not None:
            self._failed[place] = failed
            self.replies += 1
            self.failures += failed

    def as_arrived(self, alpha: float) -> float:
        """Quick, but only a hint."""
        return share_at_most(self.replies - self.failures, self.replies, alpha)

    def as_sent(self, alpha: float, floor: float) -> float:
        """The bound holds at every point, so take it where the replies were furthest under the floor."""
        if not self.failures:
            return 1.0
        failures = np.cumsum(np.frombuffer(bytes(self._failed), np.uint8), dtype=np.int64)
        calls = np.arange(1, len(failures) + 1)
        worst = int(np.argmax((failures - (1 - floor) * calls) / np.sqrt(calls + 8)))  # a few calls say little
        return min(share_at_most(int(calls[at] - failures[at]), int(calls[at]), alpha) for at in (worst, -1))
