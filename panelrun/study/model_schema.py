"""Endpoints, models and generation settings, as the study file declares them."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue

from panelrun.providers.wire import Api
from panelrun.study.base import SORTED, Count, Flag, Identifier, NonNegative, Positive, Share, Spec, Text, Texts
from panelrun.study.parsers.reasoning import InlineReasoning

LONGEST_TIMEOUT = 86_400
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Tokens = Annotated[int, Field(strict=True, ge=1, le=100_000_000)]
Rate = Annotated[NonNegative, Field(le=1_000_000)]  # USD per million tokens

_API_VERSION = re.compile(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|latest|v1)")


def _checked_url(url: str) -> str:
    # No message repeats the address: what is wrong with it may be a key.
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise ValueError("must be an http:// or https:// address, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc:
        raise ValueError("must not hold a user name or password; name the key's variable with `key_env`")
    if "#" in url or ("?" in url and not _API_VERSION.fullmatch(parts.query)):
        raise ValueError(
            "must not have a fragment (#), or a query (?) other than Azure's ?api-version=…; "
            "name the key's variable with `key_env`"
        )
    if call_path := re.search(r"/(chat/completions|responses|messages)/*$", parts.path):
        raise ValueError(f"must end at the version, as in http://127.0.0.1:8000/v1; remove /{call_path[1]}")
    return url.rstrip("/")


def _checked_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", name) or re.search(r"[A-Z0-9]{20}", name):
        raise ValueError("must be the name of an environment variable in capitals, such as LAB_KEY, never the key")
    return name


def _in_fixed_order(value: Any, keep_order: bool = False) -> Any:
    """Keys sorted, except a JSON schema's `properties`: a model writes its fields in their order."""
    if isinstance(value, list):
        return [_in_fixed_order(entry) for entry in value]
    if isinstance(value, dict):
        keys = value if keep_order else sorted(value)
        return {key: _in_fixed_order(value[key], key == "properties" and not keep_order) for key in keys}
    return value


Variable = Annotated[str, AfterValidator(_checked_variable)]
JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_in_fixed_order)]


class SettingsSpec(Spec):
    """A key that is left out is inherited; an explicit null unsets it."""

    temperature: NonNegative | None = None
    top_p: Share | None = None
    max_tokens: Tokens | None = None
    seed: Annotated[Seed, Field(lt=2**62)] | None = None  # room to add the sample's number
    stop: Texts | None = None
    reasoning: Text | None = None
    logprobs: Count | None = None
    json_schema: JsonObject | None = None
    extra: JsonObject | None = None


class LimitsSpec(Spec):
    rpm: Positive | None = None
    tpm: Positive | None = None
    input_tpm: Positive | None = None
    output_tpm: Positive | None = None
    concurrency: Count | None = None


class RatesSpec(Spec):
    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None


class PriceSpec(RatesSpec):
    above: dict[Annotated[int, Field(ge=1)], RatesSpec] = Field(default_factory=dict)


class SecretSpec(Spec):
    env: Variable
    prefix: str = ""


class EndpointSpec(Spec):
    preset: Text | None = None
    api: Api | None = None
    base_url: Annotated[str, AfterValidator(_checked_url)] | None = None
    key_env: Variable | None = None
    auth: Literal["aws", "google", "entra"] | None = None
    headers: dict[str, str | SecretSpec] = Field(default_factory=dict)
    limits: LimitsSpec | None = None
    counts_max_tokens: Flag | None = None
    timeout: Annotated[Positive, Field(le=LONGEST_TIMEOUT)] | None = None
    stream: Flag | None = None
    cache: Flag | None = None
    attempts: Annotated[Count, Field(le=100)] = 3
    batch: Flag = False


class ModelSpec(Spec):
    endpoint: Text
    id: Text
    known_as: Text | None = None  # its name in the tables of prices and capabilities; null: they do not have it
    price: PriceSpec | None = None
    tags: Annotated[dict[Identifier, str], SORTED] = Field(default_factory=dict)
    settings: SettingsSpec | None = None
    limits: LimitsSpec | None = None
    batch: Flag | None = None
    max_billed_output: Tokens | None = None
    max_image_tokens: Tokens | None = None
    inline_reasoning: InlineReasoning | None = None  # None: as each stage says
