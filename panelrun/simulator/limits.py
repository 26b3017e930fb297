"""Rate limits as providers enforce them (token bucket, fixed or sliding window), and a server's slots."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from panelrun.simulator.config import Limits
from panelrun.simulator.exchange import RejectedError

Quantity = Literal["requests", "tokens", "input-tokens", "output-tokens"]
_STEPS = 8  # output that is charged as it is made is charged in this many parts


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
        self._coming: list[tuple[float, float]] = []  # a heap: when output is made, and how much
        self._charged: Counter[Quantity] = Counter()
        self._first_at = self._last_at = 0.0

    def amounts(self, input_tokens: int, output_tokens: int, cap: int | None) -> dict[Quantity, int]:
        """What a request is charged on arrival."""
        output = (output_tokens if cap is None else cap) if self.limits.counts_max_tokens else 0
        return {"requests": 1, "tokens": input_tokens + output, "input-tokens": input_tokens, "output-tokens": output}

    def check(self, amounts: dict[Quantity, int], in_flight: int) -> None:
        now = self._catch_up()
        longest, scarcest = 0.0, ""
        for quantity, (per_minute, meter) in self._meters.items():
            if quantity != "requests" and amounts[quantity] > per_minute:
                asked = f"Limit {per_minute:.0f}, Requested {amounts[quantity]}"
                raise RejectedError("too_large", f"Request too large on {quantity} per min: {asked}.")
            if (wait := meter.wait(max(amounts[quantity], 1), now)) > longest:
                longest, scarcest = wait, quantity
        crowded = self.limits.concurrency is not None and in_flight >= self.limits.concurrency
        if not longest and not crowded:
            return
        if self.limits.counts_rejected and "requests" in self._meters:
            self._meters["requests"][1].take(1, now)
        if longest:
            raise RejectedError("rate_limited", f"Rate limit reached on {scarcest} per min.", longest)
        raise RejectedError("rate_limited", "Too many concurrent requests.")

    def take(self, amounts: dict[Quantity, int], output_tokens: int = 0, seconds: float = 0.0) -> None:
        """Admits a request whose output is made over the next `seconds`."""
        now = self._last_at = self._catch_up()
        if not self._charged:
            self._first_at = now
        for quantity, (_, meter) in self._meters.items():
            meter.take(amounts[quantity], now)
            self._charged[quantity] += amounts[quantity]
        if not self.limits.counts_max_tokens:
            self._charged.update({"tokens": output_tokens, "output-tokens": output_tokens})
            for step in range(1, _STEPS + 1):
                heapq.heappush(self._coming, (now + seconds * step / _STEPS, output_tokens / _STEPS))

    def _catch_up(self) -> float:
        """Charges the output made so far, and gives the time."""
        now = self.clock()
        while self._coming and self._coming[0][0] <= now:
            at, made = heapq.heappop(self._coming)
            for quantity in self._meters.keys() & {"tokens", "output-tokens"}:
                self._meters[quantity][1].take(made, at)
        return now

    def use(self) -> dict[str, float]:
        """Each limit's share used, from the first request admitted to the last. A burst can take it past 1."""
        minutes = (self._last_at - self._first_at) / 60
        return {name: self._charged[name] / (limit * minutes) for name, (limit, _) in self._meters.items() if minutes}

    def statuses(self) -> Iterator[LimitStatus]:
        now = self._catch_up()
        for quantity, (per_minute, meter) in self._meters.items() if self.limits.headers else ():
            remaining = max(int(meter.capacity - meter.used(now)), 0)
            yield LimitStatus(quantity, int(per_minute), remaining, meter.wait(meter.capacity, now))


class Slots:
    """A server that writes so many replies at once, and takes the other requests in order of arrival."""

    def __init__(self, count: int) -> None:
        self._free_at = [0.0] * count  # a heap

    def queue(self, seconds: float, now: float) -> float:
        """Books `seconds` of work, and gives the wait until it starts."""
        start = max(self._free_at[0], now)
        heapq.heapreplace(self._free_at, start + seconds)
        return start - now
