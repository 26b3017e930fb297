"""Keeping a handful of calls under the declared rate limits, with no Redis: they are simply spaced evenly."""

import time
from collections import Counter

from panelrun.broker.jobs import Call, limit_scopes
from panelrun.planning.duration import declared_limits, minutes_at
from panelrun.providers.wire import Route

# Calls arrive less evenly than they leave, and a provider counts arrivals.
SPACING = 1.1
MOST_AT_ONCE = 32  # where no concurrency is declared


class Pace:
    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}
        self._in_flight: Counter[str] = Counter()

    def allows(self, route: Route) -> bool:
        now = time.monotonic()
        return all(
            now >= self._free_at.get(scope, 0) and self._in_flight[scope] < (limits.concurrency or MOST_AT_ONCE)
            for scope, limits in declared_limits(route)
        )

    def begin(self, route: Route) -> None:
        self._in_flight.update(limit_scopes(route))

    def space(self, route: Route, call: Call) -> None:
        """Hold back what would follow this call, from now."""
        for scope, limits in declared_limits(route):
            minutes = minutes_at(limits, 1, call.input_tokens, call.output_tokens)
            self._free_at[scope] = time.monotonic() + 60 * SPACING * (minutes or 0)

    def end(self, route: Route) -> None:
        self._in_flight.subtract(limit_scopes(route))
