"""Rate limits as providers enforce them: by token bucket, by fixed window or by sliding window."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from panelrun.simulator.config import Limits
from panelrun.simulator.exchange import RejectedError

Quantity = Literal["requests", "tokens", "input-tokens", "output-tokens"]


class Bucket:
    def __init__(self, per_minute: float, limits: Limits) -> None:
        self._rate = per_minute / 60
        self.capacity = self._rate * limits.burst_seconds
        self._full_at = 0.0

    def used(self, now: float) -> float:
        return max(self._full_at - now, 0.0) * self._rate

    def wait(self, amount: float, now: float) -> float:
        return max(self.used(now) + min(amount, self.capacity) - self.capacity, 0.0) / self._rate

    def take(self, amount: float, now: float) -> None:
        self._full_at = max(self._full_at, now) + amount / self._rate


class FixedWindow:
    def __init__(self, per_minute: float, limits: Limits) -> None:
        self._length = limits.window_seconds
        self.capacity = per_minute * self._length / 60
        self._ends_at = self._used = 0.0

    def used(self, now: float) -> float:
        if now >= self._ends_at:
            self._ends_at, self._used = (now // self._length + 1) * self._length, 0.0
        return self._used

    def wait(self, amount: float, now: float) -> float:
        return self._ends_at - now if self.used(now) + min(amount, self.capacity) > self.capacity else 0.0

    def take(self, amount: float, now: float) -> None:
        self._used = self.used(now) + amount


class SlidingWindow:
    def __init__(self, per_minute: float, limits: Limits) -> None:
        self._length = limits.window_seconds
        self.capacity = per_minute * self._length / 60
        self._taken: deque[tuple[float, float]] = deque()  # when it leaves the window, and how much
        self._used = 0.0

    def used(self, now: float) -> float:
        while self._taken and self._taken[0][0] <= now:
            self._used -= self._taken.popleft()[1]
        return self._used

    def wait(self, amount: float, now: float) -> float:
        excess = self.used(now) + min(amount, self.capacity) - self.capacity
        free_at = now
        for leaves_at, taken in self._taken:
            if excess <= 0:
                break
            excess, free_at = excess - taken, leaves_at
        return free_at - now

    def take(self, amount: float, now: float) -> None:
        self._taken.append((now + self._length, amount))
        self._used += amount


# In each, an amount larger than the whole capacity passes when nothing else is in use, and is then owed.
Meter = Bucket | FixedWindow | SlidingWindow
_METERS: dict[str, type[Meter]] = {"bucket": Bucket, "fixed_window": FixedWindow, "sliding_window": SlidingWindow}


class LimitStatus(NamedTuple):
    """What rate-limit headers say about one quantity."""

    quantity: Quantity
    per_minute: int
    remaining: int
    reset_seconds: float


class Limiter:
    """The limits of one account, or of one model."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits = limits
        self.clock = clock
        declared: dict[Quantity, float | None] = {
            "requests": limits.rpm,
            "tokens": limits.tpm,
            "input-tokens": limits.input_tpm,
            "output-tokens": limits.output_tpm,
        }
        self._meters = {
            quantity: (per_minute, _METERS[limits.kind](per_minute, limits))
            for quantity, per_minute in declared.items()
            if per_minute
        }
        self.is_open = not self._meters and limits.concurrency is None

    def amounts(self, input_tokens: int, output_tokens: int, cap: int | None) -> dict[Quantity, int]:
        output = cap if cap is not None and self.limits.counts_max_tokens else output_tokens
        return {"requests": 1, "tokens": input_tokens + output, "input-tokens": input_tokens, "output-tokens": output}

    def check(self, amounts: dict[Quantity, int], in_flight: int) -> None:
        now = self.clock()
        longest, scarcest = 0.0, ""
        for quantity, (per_minute, meter) in self._meters.items():
            if quantity != "requests" and amounts[quantity] > per_minute:
                asked = f"Limit {per_minute:.0f}, Requested {amounts[quantity]}"
                raise RejectedError("too_large", f"Request too large on {quantity} per min: {asked}.")
            if (wait := meter.wait(amounts[quantity], now)) > longest:
                longest, scarcest = wait, quantity
        crowded = self.limits.concurrency is not None and in_flight >= self.limits.concurrency
        if not longest and not crowded:
            return
        if self.limits.counts_rejected and "requests" in self._meters:
            self._meters["requests"][1].take(1, now)
        if longest:
            raise RejectedError("rate_limited", f"Rate limit reached on {scarcest} per min.", longest)
        raise RejectedError("rate_limited", "Too many concurrent requests.")

    def take(self, amounts: dict[Quantity, int]) -> None:
        now = self.clock()
        for quantity, (_, meter) in self._meters.items():
            meter.take(amounts[quantity], now)

    def statuses(self) -> Iterator[LimitStatus]:
        now = self.clock()
        for quantity, (per_minute, meter) in self._meters.items() if self.limits.headers else ():
            remaining = max(int(meter.capacity - meter.used(now)), 0)
            yield LimitStatus(quantity, int(per_minute), remaining, meter.wait(meter.capacity, now))
