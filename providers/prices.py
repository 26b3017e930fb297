"""Suggests a price from the table bundled with genai-prices, unless litellm's table disputes it."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from panelrun.providers.presets import PRESETS
from panelrun.providers.profiles import SNAPSHOT_DATE, Entry, host_entry
from panelrun.providers.wire import Price

if TYPE_CHECKING:
    from genai_prices.types import MatchLogic, ModelInfo, ModelPrice

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_FEES_THAT_A_PRICE_CANNOT_HOLD = ("requests_kcount", "output_reasoning_mtok")
_ROUNDING = 0.02
_REGIONAL = re.compile(r"(-aiplatform|\.rep)\.googleapis\.com")


class DisputedPriceError(ValueError):
    """The two tables give a model different prices. The message has both."""


def suggest_price(
    dialect: str | None, model_id: str, at: datetime | None = None, base_url: str = ""
) -> tuple[Price, str] | None:
    """A price and its source. None unless the table names this very model and gives it a price above zero."""
    price_list = PRESETS[dialect].price_list if dialect else None
    if price_list is None:
        return None
    from genai_prices import __version__
    from genai_prices.data_snapshot import get_snapshot

    providers = {provider.id: provider for provider in get_snapshot().providers}
    for seller in (price_list, *(providers[price_list].fallback_model_providers or ())):
        if model := _exact_match(providers[seller].models, model_id.lower().removeprefix("models/")):
            if (price := _highest(_prices_of_the_day(model, at or datetime.now(UTC)))) is None:
                return None
            source = f"genai-prices {__version__}: {seller}/{model.id}"
            if other := _dispute(model, host_entry(dialect, model_id), bool(_REGIONAL.search(base_url))):
                raise DisputedPriceError(f"{price.input:g} in and {price.output:g} out by {source}, but {other}")
            return price, source
    return None


def _dispute(model: "ModelInfo", entry: Entry, is_regional: bool) -> str | None:
    """A price that the model had earlier, or has at another hour, is no dispute: litellm's table holds only one."""
    factor = 1e6 * (entry.get("regional_endpoint_uplift_multiplier", 1) if is_regional else 1)
    theirs = [entry.get(f"{side}_cost_per_token", 0) * factor for side in ("input", "output")]
    ever = [each.prices for each in model.prices] if isinstance(model.prices, list) else [model.prices]
    for price in filter(None, (_highest([each]) for each in ever)):
        if all(math.isclose(a, b, rel_tol=_ROUNDING) for a, b in zip(theirs, (price.input, price.output), strict=True)):
            return None
    return f"{theirs[0]:g} and {theirs[1]:g} by {entry['source']}" if all(theirs) else None


def _exact_match(models: "list[ModelInfo]", name: str) -> "ModelInfo | None":
    # The library's own look-up also matches on prefixes, and would price an unknown model as its neighbour.
    for model in models:
        if name == model.id.lower() or name in _aliases(model.match):
            return model
    undated = SNAPSHOT_DATE.sub("", name)
    return next((model for model in models if model.id.lower() == undated and model.is_match(name)), None)


def _aliases(match: "MatchLogic") -> Iterator[str]:
    from genai_prices.types import ClauseEquals, ClauseOr

    if isinstance(match, ClauseEquals):
        yield match.equals.lower()
    elif isinstance(match, ClauseOr):
        for clause in match.or_:
            yield from _aliases(clause)


def _prices_of_the_day(model: "ModelInfo", day: datetime) -> "list[ModelPrice]":
    if not isinstance(model.prices, list):
        return [model.prices]
    if not model.prices:
        return []
    return [model.get_prices(day.replace(hour=hour, minute=minute)) for hour in range(24) for minute in (15, 45)]


def _highest(prices: "list[ModelPrice]") -> Price | None:
    tables = [vars(price) for price in prices]
    if any(table.get(fee) for table in tables for fee in _FEES_THAT_A_PRICE_CANNOT_HOLD):
        return None

    def past(tokens: int, above: tuple[tuple[int, Price], ...] = ()) -> Price:
        fresh, output, read, write = (
            max((_rate(table.get(name), tokens) for table in tables), default=0) for name in _RATES
        )
        return Price(fresh, output, read or None, write or None, above)

    cliffs = {tier.start for table in tables for name in _RATES for tier in getattr(table.get(name), "tiers", ())}
    price = past(-1, tuple((start, past(start)) for start in sorted(cliffs)))
    return price if price.input and price.output else None


def _rate(rate: Any, past_tokens: int) -> float:
    if not hasattr(rate, "tiers"):
        return float(rate or 0)
    return float(next((tier.price for tier in reversed(rate.tiers) if tier.start <= past_tokens), rate.base))
