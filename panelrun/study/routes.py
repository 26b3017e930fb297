"""From a study's endpoints and models to routes: presets, keys, limits and prices resolved."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from panelrun.errors import InputError, suggest
from panelrun.providers.clouds import CLOUDS, is_own_host
from panelrun.providers.formats import wire_format
from panelrun.providers.headers import header_problem
from panelrun.providers.presets import PRESETS, Preset, preset_at
from panelrun.providers.prices import DisputedPriceError, suggest_price
from panelrun.providers.profiles import look_up
from panelrun.providers.spellings import SLOW_TOKENS_PER_HOUR
from panelrun.providers.wire import Api, Header, Limits, Price, Profile, Route
from panelrun.study.base import KeyPath
from panelrun.study.document import Document
from panelrun.study.model_schema import (
    LONGEST_TIMEOUT,
    EndpointSpec,
    LimitsSpec,
    ModelSpec,
    PriceSpec,
    RatesSpec,
    SecretSpec,
)
from panelrun.study.schema import StudySpec

_LEAST_DEFAULT_TIMEOUT = 600.0
_NOWHERE = "http://simulated.invalid/v1"  # a simulated run puts its own server's address in place of any


class LookedUp(NamedTuple):
    """What was taken from the tables for one model."""

    price: tuple[Price, str] | None  # with its source
    profile: Profile


Frozen = Mapping[str, LookedUp]  # by the study's name for a model


def frozen_in(routes: Mapping[str, Route]) -> Frozen:
    return {model: LookedUp((route.price, route.price_source), route.profile) for model, route in routes.items()}


class Endpoint(NamedTuple):
    spec: EndpointSpec
    dialect: str | None
    api: Api
    base_url: str | None
    key_env: str | None
    auth: str | None
    headers: tuple[Header, ...]
    limits: Limits
    counts_max_tokens: bool


def resolve_endpoint(name: str, spec: StudySpec, document: Document) -> Endpoint:
    written = spec.endpoints.get(name) or EndpointSpec()
    dialect = written.preset or (name if _is_presets_name(name, written) else preset_at(written.base_url))
    if dialect is None:
        if written.api is None or written.base_url is None:
            raise document.fail(("endpoints", name), "needs `api` and `base_url`, or else a `preset`")
        preset = Preset(api=written.api, counts_max_tokens=written.api.startswith("openai"))
    elif dialect in PRESETS:
        preset = PRESETS[dialect]
    else:
        raise document.fail(("endpoints", name, "preset"), f"no preset {dialect!r}; {suggest(dialect, PRESETS)}")
    base_url = written.base_url or preset.base_url
    # A vendor's key goes to another address only when the study says so in as many words.
    is_vendors = base_url == preset.base_url or is_own_host(preset.auth or "", base_url or "")
    vendor_key = preset.key_env if is_vendors else None
    names_key = "key_env" in written.model_fields_set
    endpoint = Endpoint(
        written,
        dialect,
        written.api or preset.api,
        base_url,
        written.key_env if names_key else None if written.auth else vendor_key,
        written.auth or (None if names_key or preset.key_env else preset.auth),
        tuple(_header(*pair) for pair in written.headers.items()),
        _limits(preset.limits, written.limits),
        preset.counts_max_tokens if written.counts_max_tokens is None else written.counts_max_tokens,
    )
    for place, problem in _credential_problems(endpoint, preset):
        raise document.fail(("endpoints", name, *place), problem)
    return endpoint


def _is_presets_name(name: str, written: EndpointSpec) -> bool:
    """An endpoint that is merely called `bedrock` or `vertex`, such as a proxy, must not be signed in to."""
    if (preset := PRESETS.get(name)) and preset.auth and not preset.key_env and written.api and written.base_url:
        return is_own_host(preset.auth, written.base_url) and "key_env" not in written.model_fields_set
    return preset is not None


def _header(name: str, value: str | SecretSpec) -> Header:
    return Header(name.lower(), value) if isinstance(value, str) else Header(name.lower(), value.prefix, value.env)


def _credential_problems(endpoint: Endpoint, preset: Preset) -> Iterator[tuple[KeyPath, str]]:
    if auth := endpoint.auth:
        if auth != preset.auth:
            owner = next(name for name, each in PRESETS.items() if each.auth == auth)
            yield ("auth",), f"{auth} goes with `preset: {owner}`"
        if endpoint.key_env:
            yield ("auth",), "takes the place of a key; remove it, or `key_env`"
        if endpoint.base_url and not is_own_host(auth, endpoint.base_url):
            yield (
                ("base_url",),
                f"a token from {auth} goes only to that cloud's own hosts, as in {CLOUDS[auth].example}; "
                "for another address, name a key's variable with `key_env`",
            )
    seen = set()
    for written, header in zip(endpoint.spec.headers, endpoint.headers, strict=True):
        if problem := header_problem(header):
            yield ("headers", written), problem
        if header.name in seen:
            yield ("headers", written), "is given twice; a header's name has no upper or lower case"
        seen.add(header.name)


def resolve_route(
    name: str,
    spec: StudySpec,
    document: Document,
    frozen: LookedUp | None,
    most_output: int,
    *,
    simulated: bool,
    migrated: bool,
) -> Route:
    """`most_output` is the largest `max_tokens` of the model's calls."""
    model = spec.models[name]
    endpoint = resolve_endpoint(model.endpoint, spec, document)
    if endpoint.base_url is None and not simulated:
        raise document.fail(
            ("models", name, "endpoint"),
            f"{endpoint.dialect} has no fixed address; give it one under `endpoints.{model.endpoint}.base_url`",
        )
    with document.blame(("models", name, "price")):
        price, source = _price_of(model, endpoint, frozen)
    route = Route(
        model=name,
        model_id=model.id,
        endpoint=model.endpoint,
        api=endpoint.api,
        dialect=endpoint.dialect,
        base_url=endpoint.base_url or _NOWHERE,
        key_env=endpoint.key_env,
        auth=endpoint.auth,
        headers=endpoint.headers,
        price=price,
        price_source=source,
        profile=_profile_of(model, endpoint, frozen),
        format_1=migrated,
        max_billed_output=model.max_billed_output,
        max_image_tokens=model.max_image_tokens,
        account_limits=endpoint.limits,
        model_limits=_limits(Limits(), model.limits),
        counts_max_tokens=endpoint.counts_max_tokens,
        timeout=endpoint.spec.timeout or _default_timeout(max(most_output, model.max_billed_output or 0)),
        stream=endpoint.spec.stream,
        cache=endpoint.spec.cache,
        attempts=endpoint.spec.attempts,
        batch=endpoint.spec.batch if model.batch is None else model.batch,
    )
    if route.headers and (route.key_env or route.auth):
        wire = wire_format(route)
        carrying = {"authorization"} if route.auth else wire.headers("key").keys() - wire.headers(None).keys()
        if taken := carrying & {header.name for header in route.headers}:
            raise document.fail(
                ("endpoints", model.endpoint, "headers"),
                f"{taken.pop()} already carries the endpoint's key; remove it, or write `key_env: null`",
            )
    return route


def _default_timeout(most_output: int) -> float:
    """Long enough for the longest reply: cutting those off would select the sample, and pay for nothing."""
    return min(max(_LEAST_DEFAULT_TIMEOUT, 3600 * most_output / SLOW_TOKENS_PER_HOUR), LONGEST_TIMEOUT)


def _table_name(model: ModelSpec) -> str:
    return (model.known_as or "") if "known_as" in model.model_fields_set else model.id


def _price_of(model: ModelSpec, endpoint: Endpoint, frozen: LookedUp | None) -> tuple[Price, str]:
    if model.price:
        return _price(model.price), "study"
    if frozen and frozen.price:
        return frozen.price
    advice = "add `price: {input: …, output: …}` in USD per million tokens"
    try:
        priced = suggest_price(endpoint.dialect, _table_name(model), None, endpoint.base_url or "")
    except DisputedPriceError as both:
        raise InputError(
            f"the price of {model.id!r} is disputed: {both}; look up your vendor's, and {advice}"
        ) from None
    if priced is None:
        other = ", or name the deployment's model with `known_as`" * (endpoint.dialect == "azure")
        raise InputError(
            f"no price is known for {model.id!r}, and the cap needs one; {advice} (0 if it is free){other}"
        )
    return priced


def _profile_of(model: ModelSpec, endpoint: Endpoint, frozen: LookedUp | None) -> Profile:
    """A model that format 1 took up keeps its empty profile, so that its requests stay accepted and unchanged."""
    name = _table_name(model)
    return frozen.profile if frozen and frozen.profile.name in (None, name) else look_up(endpoint.dialect, name)


def _limits(defaults: Limits, written: LimitsSpec | None) -> Limits:
    return replace(defaults, **written.model_dump(exclude_unset=True)) if written else defaults


def _price(written: RatesSpec) -> Price:
    above = sorted(written.above.items()) if isinstance(written, PriceSpec) else []
    tiers = tuple((tokens, _price(rates)) for tokens, rates in above)
    return Price(written.input, written.output, written.cache_read, written.cache_write, tiers)
