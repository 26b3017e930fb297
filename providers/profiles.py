"""What a model accepts, from the table that comes with litellm. The package itself is never imported: it is slow."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from panelrun.providers.presets import PRESETS
from panelrun.providers.spellings import EFFORTS
from panelrun.providers.wire import Profile

Entry = Mapping[str, Any]

SNAPSHOT_DATE = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d)$")
_FILE = "litellm/model_prices_and_context_window_backup.json"
# Around a maker's own name for a model: a router's or a cloud's prefix, and its version or variant.
_WRAPPING = re.compile(r"^.*/|^(?:[a-z-]+\.)+(?=claude|gpt|grok)|(?:-v\d+)?:[\w-]+$")
_VERSIONED = re.compile(r"(\D+-)(\d)(?:[.-](\d{1,2}))?((?:-\D+)?)")
# Only these makers' models behave alike wherever they are served. Each has its prefix in the table.
_CLOSED_MAKERS = {"openai": "", "anthropic": "", "gemini": "gemini/", "xai": "xai/"}
# Their entries are complete: what they do not claim, the model lacks. Other hosts' entries leave much out.
_COMPLETE = (*_CLOSED_MAKERS, "mistral", "deepseek")
_FEATURES = {
    "sampling": "supports_sampling_params",
    "stop": "supports_stop_sequences",
    "logprobs": "supports_logprobs",
    "json_schema": "supports_response_schema",
    "tools": "supports_function_calling",
    "forced_tools": "supports_forced_tool_use",
    "prefill": "supports_assistant_prefill",
    "images": "supports_vision",
    "pdfs": "supports_pdf_input",
}


@cache
def _table() -> tuple[dict[str, msgspec.Raw], str]:
    package = distribution("litellm")
    content = Path(str(package.locate_file(_FILE))).read_bytes()
    return msgspec.json.decode(content, type=dict[str, msgspec.Raw]), f"litellm {package.version}"


def _first(keys: Iterator[str]) -> Entry:
    entries, source = _table()
    key = next((key for key in keys if key in entries), None)
    return {} if key is None else msgspec.json.decode(entries[key]) | {"source": f"{source}: {key}"}


def host_entry(dialect: str | None, name: str) -> Entry:
    """What the table says of a model as this vendor serves it."""
    prefixes = PRESETS[dialect].table_prefixes if dialect else ()
    name = name.removeprefix("models/")
    return _first(prefix + each for each in (name, SNAPSHOT_DATE.sub("", name)) for prefix in prefixes)


def _maker_entry(name: str) -> Entry:
    name = _WRAPPING.sub("", name.lower())
    name = name.replace(".", "-") if name.startswith("claude") else name
    for maker, prefix in _CLOSED_MAKERS.items():
        entry = _first(chain([prefix + name], _latest_up_to(prefix + SNAPSHOT_DATE.sub("", name))))
        if entry.get("litellm_provider") == maker and not name.startswith("gemma"):
            return entry
    return {}


def _latest_up_to(key: str) -> Iterator[str]:
    """The key, then its family's latest earlier version: a model that the table lacks so far is taken to be alike."""
    yield key
    if ours := _VERSIONED.fullmatch(key):
        family = (found for each in _table()[0] if each.startswith(ours[1]) and (found := _VERSIONED.fullmatch(each)))
        versions = {_version(found): found[0] for found in family if (found[1], found[4]) == (ours[1], ours[4])}
        yield from (versions[each] for each in sorted(versions, reverse=True) if each < _version(ours))


def _version(found: re.Match[str]) -> tuple[int, int]:
    return int(found[2]), int(found[3] or 0)


def look_up(dialect: str | None, name: str) -> Profile:
    """With an empty name, or one that the table lacks, nothing is known and so nothing is refused."""
    preset = PRESETS[dialect] if dialect else None
    unknown = Profile(name=name, price_headroom=preset.price_headroom if preset else 0)
    if not name or (preset and not preset.price_list):  # on one's own server, any model can have any name
        return unknown
    host = host_entry(dialect, name)
    if not (entry := _maker_entry(name) or host):
        return unknown
    maker = entry.get("litellm_provider", "")
    if maker in _COMPLETE and "supports_function_calling" in entry:
        entry = {"supports_vision": False, "supports_reasoning": False, **entry}
    lacks = [feature for feature, flag in _FEATURES.items() if entry.get(flag) is False]
    if host.get("mode") == "responses":
        lacks.append("chat")
    if maker == "anthropic" and not entry.get("supports_adaptive_thinking"):
        lacks.append("adaptive_thinking")
    return msgspec.structs.replace(
        unknown,
        source=entry["source"],
        maker=maker if maker in _CLOSED_MAKERS else None,
        reasons=bool(entry.get("supports_reasoning")),
        default_effort=entry.get("default_reasoning_effort"),
        thinks_between_tools=bool(entry.get("supports_between_tools_thinking")),
        lacks=tuple(lacks),
        lacks_reasoning=tuple(word for word in ("off", *EFFORTS) if _takes(entry, maker, word) is False),
        most_output=host.get("max_output_tokens") if maker in ("openai", "anthropic") else None,
        retires=host.get("deprecation_date"),
        cache_least_tokens=int(entry.get("prompt_cache_min_tokens") or 0) or None,
        cache_breakpoints=bool(entry.get("supports_prompt_cache_breakpoint")),
    )


def _takes(entry: Entry, maker: str, word: str) -> bool | None:
    """Whether a model takes a word of `reasoning`. None if the table does not say."""
    if word == "off" and maker in ("anthropic", "deepseek"):  # theirs is a switch, not an effort
        return not entry.get("thinking_always_on")
    if entry.get("supports_reasoning") is False:
        return False
    effort = "none" if word == "off" else word
    if levels := entry.get("reasoning_effort_levels"):
        return effort in levels
    stated: bool | None = entry.get(f"supports_{effort}_reasoning_effort")
    if stated is None and maker == "openai" and word in ("off", "minimal") and entry.get("supports_reasoning"):
        return False  # these two came later, and the table names them where they work
    if stated is None and maker == "gemini" and word == "off":
        return _takes(entry, maker, "minimal")  # one with no minimal level may accept a budget of 0, and think anyway
    return stated
