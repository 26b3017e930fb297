"""Calls that await an attempt, and the one retry policy. Nothing is asked again because of what a model said."""

import heapq
from itertools import count

import msgspec
import tenacity

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault

_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=8) + tenacity.wait_random(0, 0.5)


class Retries:
    """One call's attempts, as a tenacity loop that takes a step whenever a worker has stored a fault.

    Its `sleep` only notes the wait. The retry is then a new job, so it passes the limits and the budget again.
    """

    def __init__(self, attempts: int | None) -> None:
        self._waits: list[float] = []
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda result: isinstance(result, Fault)),
            stop=tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never,
            wait=_backoff_or_as_asked,
            sleep=self._waits.append,
            retry_error_callback=lambda _: None,  # ends the loop without raising
        )
        self._loop = iter(retrying)
        self._attempt = next(self._loop, None)

    def wait_after(self, fault: Fault) -> float | None:
        """The seconds until the next attempt; None when they are used up."""
        if self._attempt:
            self._attempt.retry_state.set_result(fault)
            self._attempt = next(self._loop, None)
        return self._waits.pop() if self._attempt else None


def _backoff_or_as_asked(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    fault: Fault = state.outcome.result()
    return max(_BACKOFF(state), fault.retry_after or 0)


class Pending(msgspec.Struct, gc=False):
    """A call that has been let out and has no final record yet."""

    call: Call
    epoch: str | None = None  # that in which it is queued or in flight; None while it waits in the scheduler
    retries: Retries | None = None  # made at the first fault, so that an ordinary call pays nothing for it
    free_retries: Retries | None = None  # those that use no attempt
    fault: Fault | None = None
    failures: int = 0
    paid_failures: int = 0  # that may have been billed
    had_last_try: bool = False  # after its attempts, once the endpoint was seen to work
    first_sent_at: float = 0.0  # of the attempts that failed
    last_sent_at: float = 0.0

    def note(self, fault: Fault, sent_at: float) -> None:
        if self.fault is None or (self.fault.billed and not fault.billed):  # as when a server dies, and stays away
            self.first_sent_at = sent_at
        self.fault, self.failures, self.last_sent_at = fault, self.failures + 1, sent_at

    def wait_after(self, fault: Fault, attempts: int) -> float | None:
        self.retries = self.retries or Retries(attempts)
        return self.retries.wait_after(fault)

    def free_wait_after(self, fault: Fault) -> float:
        self.free_retries = self.free_retries or Retries(None)
        return self.free_retries.wait_after(fault) or 0.0


class PendingCalls(dict[str, Pending]):
    """One model's pending calls by id, with the time at which each that waits may be queued again."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, Pending]] = []
        self._order = count()

    @property
    def out(self) -> int:
        """How many are queued or in flight."""
        return sum(pending.epoch is not None for pending in self.values())

    def add(self, call: Call) -> Pending:
        return self.setdefault(call.id, Pending(call))

    def wait(self, pending: Pending, until: float = 0.0) -> None:
        pending.epoch = None
        heapq.heappush(self._waiting, (until, next(self._order), pending))

    def has_due(self, now: float) -> bool:
        return bool(self._waiting) and self._waiting[0][0] <= now

    def next_due(self, now: float) -> Pending | None:
        while self.has_due(now):
            pending = heapq.heappop(self._waiting)[2]
            if self.get(pending.call.id) is pending and pending.epoch is None:
                return pending
        return None
