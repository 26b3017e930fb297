"""When one model's next batch may be submitted, and how large it may be."""

from panelrun.providers.wire import Fault

GATHER_S = (0.25, 60.0)
LONGEST_BACKOFF_S = 600.0
MOST_FAILURES = 6


def backoff_seconds(failures: int, fault: Fault) -> float:
    return max(min(2.0 ** min(failures - 1, 16), LONGEST_BACKOFF_S), fault.retry_after or 0)


class Intake:
    def __init__(self) -> None:
        self.most_calls: int | None = None  # learnt from refusals, since an account's limits can be below the API's
        self.needs = 0  # the worst case of a call that the cap had no room for
        self._failures = 0
        self._tried_at = self._held_until = float("-inf")

    def is_due(self, now: float, batches_out: int) -> bool:
        # Later stages and dialogues come in a trickle, so the more batches are out, the longer the next one fills.
        shortest, longest = GATHER_S
        gather = min(shortest * (1 + batches_out) ** 1.5, longest)
        return now >= max(self._tried_at + gather, self._held_until)

    def tried(self, now: float) -> None:
        self._tried_at = now

    def served(self) -> None:
        self._failures, self._held_until = 0, float("-inf")

    def refused(self, fault: Fault, calls: int, batches_out: int, now: float) -> bool:
        """A batch was not taken, or failed before any call ran. False if trying again is of no use."""
        is_queue_full = fault.kind == "throttled" and batches_out > 0
        if fault.kind in ("throttled", "bad_request") and calls > 1 and not is_queue_full:
            self.most_calls, self._held_until = (calls + 1) // 2, now + (fault.retry_after or 0)
            return True
        self._failures += 1
        self._held_until = now + backoff_seconds(self._failures, fault)
        return is_queue_full or (fault.kind in ("transient", "throttled") and self._failures < MOST_FAILURES)
