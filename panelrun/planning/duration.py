"""How long calls take, from the declared limits and from measured latency."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from panelrun.broker.jobs import limit_scopes
from panelrun.providers.wire import Limits, Route
from panelrun.scheduler.window import FIRST_CALLS

if TYPE_CHECKING:
    from panelrun.planning.forecast import ModelForecast

IN_FLIGHT_SHARE = 0.1  # of the cap


def declared_limits(route: Route) -> Iterator[tuple[str, Limits]]:
    """The account's and the model's, each with the name of what shares it."""
    return zip(limit_scopes(route), (route.account_limits, route.model_limits), strict=True)


def minutes_at(limits: Limits, calls: float, tokens_in: float, tokens_out: float) -> float | None:
    """None if no rate is limited."""
    demands = (
        (calls, limits.rpm),
        (tokens_in + tokens_out, limits.tpm),
        (tokens_in, limits.input_tpm),
        (tokens_out, limits.output_tpm),
    )
    return max((demand / limit for demand, limit in demands if limit), default=None)


def least_seconds(live: Sequence["ModelForecast"], routes: Mapping[str, Route]) -> float | None:
    """At the declared rates."""
    seconds = []
    for limits, group in _sharing(live, routes):
        tokens_out = sum(
            each.most_output_tokens if routes[each.model].counts_max_tokens else each.output_tokens for each in group
        )
        requests, tokens_in = sum(each.requests for each in group), sum(each.input_tokens for each in group)
        if (minutes := minutes_at(limits, requests, tokens_in, tokens_out)) is not None:
            seconds.append(60 * minutes)
    return max(seconds, default=None)


def expected_seconds(
    live: Sequence["ModelForecast"], routes: Mapping[str, Route], cap_usd: float, concurrency: int
) -> float | None:
    """The tightest of the rates, the calls allowed at once and the share of the cap that may be in flight, after
    the ramp at the start. None until some latency is measured."""
    if not (timed := [each for each in live if each.seconds_each is not None]):
        return None
    bounds = [least_seconds(live, routes) or 0, _busy_seconds(timed) / concurrency]
    bounds += [_busy_seconds(group) / (limits.concurrency or concurrency) for limits, group in _sharing(timed, routes)]
    at_risk = IN_FLIGHT_SHARE * cap_usd
    bounds.append(sum(_busy_seconds([each]) * min(each.worst_call_usd / at_risk, 1) for each in timed if at_risk))
    # The calls in flight double every round trip, until the tightest bound holds them.
    at_once = _busy_seconds(timed) / max(*bounds, 1e-9)
    round_trips = math.log2(1 + min(at_once, max(each.calls for each in timed)) / FIRST_CALLS)
    return max(bounds) + max(each.seconds_each or 0 for each in timed) * max(round_trips, 1)


def _busy_seconds(group: Sequence["ModelForecast"]) -> float:
    return sum(each.calls * (each.seconds_each or 0) for each in group)


def _sharing(
    forecasts: Sequence["ModelForecast"], routes: Mapping[str, Route]
) -> list[tuple[Limits, list["ModelForecast"]]]:
    groups: dict[tuple[str, Limits], list[ModelForecast]] = {}
    for each in forecasts:
        for scope in declared_limits(routes[each.model]):
            groups.setdefault(scope, []).append(each)
    return [(limits, group) for (_, limits), group in groups.items()]
