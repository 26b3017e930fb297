"""How many calls one model can take at once. It does no I/O and reads no clock."""

import math
from typing import NamedTuple

FIRST_WINDOW, SECOND_WINDOW = 8, 32  # for a server that we know nothing of: before its first reply, and after
HOSTED_WINDOW = 512  # a vendor's fleet is bounded by rate limits, and not by calls at once
GAIN = 3  # how many times its unloaded latency a call may take, and so the growth in a round
HARMLESS_S = 1.5  # a queue this short times nothing out, and covers the way through Redis and storage
ERROR_SHARE, TIMEOUT_SHARE = 0.05, 0.1  # of a round's attempts; fewer are taken for chance
FEWEST_RESULTS, FEWEST_TIMEOUTS = 8, 3
LEAST_GAIN = 1.5  # however near a timeout is, and under errors that a larger window only adds to
GROWN = 1.15  # times the throughput of the round before
FADING = 0.7  # of the best throughput, in each round
TELLING_CHANGE = 1.7  # in the load or the latency, from one round to a later one


class _Round(NamedTuple):
    load: float  # the mean number of calls in flight
    latency: float


class Congestion:
    """One model's congestion window: the most calls that may be out at once, retries included.

    Time is cut into rounds, each as long as one call takes. After each, the window becomes the round's throughput
    times a target latency, which is a few times that of the first replies. While the server keeps up, that multiplies
    the window. Once it only queues our calls, throughput stops growing and so does the window. Times are Unix times.
    """

    def __init__(self, *, is_hosted: bool) -> None:
        self.window = HOSTED_WINDOW if is_hosted else FIRST_WINDOW
        self._in_flight, self._observed_at = 0, math.inf
        self._first_reply_at: float | None = None
        self._early_calls = self._early_replies = 0  # those sent before the first reply
        self._early_seconds = self._early_since = 0.0
        self._unloaded_s: float | None = None  # once the early replies have proved too quick a yardstick
        self._deadline_s = math.inf  # at which a gateway gives up
        self._last_throughput = self._best_throughput = 0.0
        self._is_baseline_doubted = False
        self._earlier: _Round | None = None
        self.start_round()

    def start_round(self) -> None:
        self._seconds = self._call_seconds = self._reply_seconds = 0.0
        self._replies = self._errors = 0
        self._timeouts: list[float] = []

    def observe(self, in_flight: int, now: float) -> None:
        """Called often, after the results that have landed."""
        if self._in_flight or self._replies:
            elapsed = max(now - self._observed_at, 0)
            self._seconds += elapsed
            self._call_seconds += elapsed * self._in_flight
        self._in_flight, self._observed_at = in_flight, now
        if not self._seconds:
            return
        load, timeouts = self._call_seconds / self._seconds, len(self._timeouts)
        if timeouts >= max(FEWEST_TIMEOUTS, TIMEOUT_SHARE * max(load, self._replies + timeouts)):
            self._keep_within_deadline(now)
        if self._replies >= max(load, FEWEST_RESULTS):
            self._end_round(load, now)

    def answered(self, seconds: float, now: float) -> None:
        if self._first_reply_at is None:
            self._first_reply_at, self._early_since = now, now - seconds
            self._early_calls, self.window = max(self._in_flight, 1), max(self.window, SECOND_WINDOW)
            self.start_round()
        else:
            self._replies += 1
            self._reply_seconds += seconds
        if now - seconds <= self._first_reply_at and self._early_replies < self._early_calls:
            self._early_replies += 1
            self._early_seconds += seconds

    def failed(self, seconds: float, *, is_timeout: bool) -> None:
        """A 429, an overload error or a timeout."""
        self._errors += 1
        if is_timeout and self._first_reply_at is not None and seconds > HARMLESS_S:
            self._timeouts.append(seconds)

    def _keep_within_deadline(self, now: float) -> None:
        """By the best recent throughput, since outages and long items time out too, whatever the window."""
        if len(self._timeouts) <= self._replies and min(self._timeouts) < 2 * self._baseline_s(now):
            return  # calls take nearly that long with no queue
        self._deadline_s = min(self._timeouts)
        # At a server with one or two slots the early calls were queued already, so they may have been too slow.
        has_grown = self._best_throughput * self._baseline_s(now) > GAIN * self._early_calls / 2
        self._is_baseline_doubted |= len(self._timeouts) > self._replies and not has_grown
        self._best_throughput = max(self._best_throughput, self._replies / self._seconds)
        if self._best_throughput:
            self.window = min(self.window, math.ceil(self._best_throughput * self._target_s(GAIN, now)))

    def _end_round(self, load: float, now: float) -> None:
        # Little's law gives the latency, since the mean of the replies misses the slow calls that are still out. But
        # calls that hang are no queue either, so it is taken as at most twice that mean.
        latency = max(min(load * self._seconds, 2 * self._reply_seconds) / self._replies, 1e-6)
        throughput = max(self._replies / self._seconds, load / latency)
        has_grown = throughput > GROWN * self._last_throughput
        self._last_throughput, self._best_throughput = throughput, max(throughput, FADING * self._best_throughput)
        if load:
            self._compare(_Round(load, latency))
        has_errors = self._errors > max(ERROR_SHARE * (self._errors + self._replies), 1)
        gain = LEAST_GAIN if has_errors and not has_grown else GAIN
        wanted = math.ceil(min(throughput * self._target_s(gain, now), gain * self.window))
        if wanted < load:
            self.window = max(min(wanted, self.window), math.ceil(min(load, self.window) / 2))
        elif has_errors:
            self.window = max(wanted, self.window // 2)
        else:  # a limit or a lack of work may have kept the throughput down
            self.window = max(wanted, self.window)
        self.start_round()

    def _target_s(self, gain: float, now: float) -> float:
        baseline_s = self._baseline_s(now)
        least_s = 0 if self._is_baseline_doubted and not self._unloaded_s else LEAST_GAIN * baseline_s
        return min(max(gain * baseline_s, HARMLESS_S), max(self._deadline_s / 2, least_s))

    def _compare(self, latest: _Round) -> None:
        """Latency that does not follow the load is no queue of ours: the prompts or the provider have changed."""
        if earlier := self._earlier:
            load, latency = math.log(latest.load / earlier.load), math.log(latest.latency / earlier.latency)
            if max(abs(load), abs(latency)) < math.log(TELLING_CHANGE):
                return
            if abs(load) >= math.log(TELLING_CHANGE) and abs(latency / load) < 1 / 3:
                self._unloaded_s = min(latest.latency, earlier.latency)
        if self._unloaded_s:
            self._unloaded_s = min(self._unloaded_s, latest.latency)
        self._earlier = latest

    def _baseline_s(self, now: float) -> float:
        """At first, the mean latency of the early calls. For a while, those that are still out count at their age."""
        if self._unloaded_s:
            return self._unloaded_s
        mean_s = self._early_seconds / self._early_replies
        age_s = min(max(now - self._early_since, mean_s), GAIN * mean_s)
        return (self._early_seconds + (self._early_calls - self._early_replies) * age_s) / self._early_calls
