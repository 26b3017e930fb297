"""Writes settings in a route's spelling. Each is sent as registered, or refused; none is dropped."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from panelrun.providers.extra import add_extra
from panelrun.providers.model_rules import check_model_rules, rules_for
from panelrun.providers.presets import quirks
from panelrun.providers.spellings import Fields, Spelling
from panelrun.providers.wire import Route, Settings, UnsupportedSettingError

_PLAIN_SETTINGS = ("max_tokens", "temperature", "top_p", "seed", "stop", "json_schema")


def settings_fields(route: Route, spelling: Spelling, settings: Settings, api_fields: Fields) -> dict[str, Any]:
    """All of a request's body but the model and the messages."""
    if route.batch:
        check_batch_api(route)
    check_model_rules(route, settings)
    body: dict[str, Any] = {}
    for path, value in (*_spelled(route, spelling, settings), *api_fields.items()):
        *parents, name = path.split(".")
        holder = body
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = value
    add_extra(body, settings.extra or {})
    return body


def check_batch_api(route: Route) -> None:
    if route.api not in quirks(route).batch_apis:
        raise UnsupportedSettingError(
            f"batch: endpoint {route.endpoint} has no batch API that panelrun speaks "
            "(OpenAI's, Anthropic's or Gemini's); remove `batch: true`"
        )


def _spelled(route: Route, plain: Spelling, settings: Settings) -> Iterator[tuple[str, Any]]:
    spelling = quirks(route).spellings.get(route.api, plain)
    for name in _PLAIN_SETTINGS:
        if (value := getattr(settings, name)) is None:
            continue
        if (path := getattr(spelling, name)) is None:
            raise UnsupportedSettingError(
                f"{name}: endpoint {route.endpoint} ({route.api}) cannot carry it; set `{name}: null` for this model"
            )
        yield path, value
    if settings.json_schema is not None:
        yield from spelling.beside_schema.items()
    if settings.reasoning is not None:
        yield from _reasoning(route, spelling, settings.reasoning).items()
    yield from spelling.always.items()
    if spelling.price_ceiling:
        ceilings = {"prompt": route.price.input, "completion": route.price.output, "request": 0}
        yield spelling.price_ceiling, {name: f"{Decimal(str(price)):f}" for name, price in ceilings.items()}


def _reasoning(route: Route, spelling: Spelling, word: str) -> Fields:
    choices = dict(spelling.reasoning)
    for rule in rules_for(route):
        choices = {known: fields for known, fields in choices.items() if known not in rule.lacks_reasoning}
        choices.update(rule.reasoning)
    if word not in choices:
        raise UnsupportedSettingError(
            f"reasoning: {route.model_id} at endpoint {route.endpoint} cannot take {word!r}; "
            f"choose from {', '.join([*choices, 'null'])}, or use the vendor's own field in `extra`"
        )
    return choices[word]
