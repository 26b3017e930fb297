"""Each vendor's rules for its prompt cache, and the marks that a request carries for it. The text never changes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from panelrun.providers.presets import is_hosted, quirks
from panelrun.providers.wire import Attachment, CacheMarks, Cut, Message, Route, Settings

MOST_BREAKPOINTS = 4
READ_FACTOR, WRITE_FACTOR = 0.1, 1.25  # times the input price, where breakpoints are charged for; some read for less
BATCH_HITS = 0.3  # the least share of a batch's calls that Anthropic says find their entry
LEAST_TOKENS, _LEAST_LOCAL_TOKENS = 1024, 256
_LIFE_S, _OPENAI_LIFE_S = 300.0, 1800.0
_OPENAI_APIS = ("openai-chat", "openai-responses")

Mark = Literal["cache_control", "prompt_cache_breakpoint"]
_MARKS: dict[Mark, dict[str, str]] = {
    "cache_control": {"type": "ephemeral"},
    "prompt_cache_breakpoint": {"mode": "explicit"},
}


class CacheRules(msgspec.Struct, frozen=True, kw_only=True):
    """How one route's cache is used. With no more than these defaults, calls that share a prefix just go together."""

    least_tokens: int  # in a prefix that is kept
    life: float = _LIFE_S  # seconds from its latest request
    read: float = 1.0  # times the input price
    write: float = 1.0
    hits: float = 1.0  # the share of the calls after a write that will read it
    mark: Mark | None = None  # the field of a breakpoint
    key: str | None = None  # the field that sends calls to the same machine
    has_slots: bool = False  # the server keeps one prompt for each call that it can work on at once

    @property
    def waits(self) -> bool:
        """An entry can be read only once its writer is answered, and that is worth waiting for."""
        return self.read < 1 and self.hits == 1

    def repays(self, readers: float, hits: float) -> bool:
        """Whether to write an entry that so many later calls could read. One that misses it writes it again."""
        return readers * (hits * (1 - self.read) - (1 - hits) * (self.write - 1)) > self.write - 1


def mark_of(route: Route) -> Mark | None:
    """The field that the model's API has for a breakpoint, whether or not this endpoint is known to take it."""
    if route.api == "anthropic" or (route.api == "openai-chat" and _is_claude(route)):
        return "cache_control"
    return "prompt_cache_breakpoint" if route.api in _OPENAI_APIS and route.profile.cache_breakpoints else None


def has_usual_rates(route: Route) -> bool:
    """Its reads and writes cost at most `READ_FACTOR` and `WRITE_FACTOR`. Format 1 assumed no discount."""
    return not route.format_1 and (_is_claude(route) or route.profile.cache_breakpoints)


def _is_claude(route: Route) -> bool:
    return route.dialect == "anthropic" or route.profile.maker == "anthropic" or "claude" in route.model_id.lower()


@lru_cache(maxsize=1024)
def cache_rules(route: Route) -> CacheRules | None:
    """None if the study has turned the plan off."""
    if route.cache is False:
        return None
    preset, price, mark = quirks(route), route.price, mark_of(route)
    is_priced = price.cache_read is not None and price.cache_read < price.input
    if route.dialect:  # a cloud takes Claude's only in Claude's API
        is_known = mark in preset.cache_marks and (not preset.auth or route.api == "anthropic")
    else:  # breakpoints are part of Anthropic's API, but another model behind it may have no use for them
        is_known = route.api == "anthropic" and (is_priced or _is_claude(route))
    may_add = route.cache or not route.format_1  # whose requests stay as they were registered
    mark = mark if route.cache or (may_add and is_known) else None
    read = (price.cache_read or 0) / price.input if is_priced else READ_FACTOR if mark else 1
    if not mark and (_is_claude(route) or route.profile.cache_breakpoints):
        read = 1  # nothing is kept but at a breakpoint
    write = price.cache_write / price.input if price.cache_write and price.input else WRITE_FACTOR
    usual_least = preset.cache_least_tokens or (LEAST_TOKENS if is_hosted(route) or mark else _LEAST_LOCAL_TOKENS)
    return CacheRules(
        least_tokens=route.profile.cache_least_tokens or usual_least,
        life=_OPENAI_LIFE_S if mark == "prompt_cache_breakpoint" else _LIFE_S,
        read=read,
        write=max(write, 1) if mark else 1,
        hits=BATCH_HITS if route.batch else 1,
        mark=mark,
        key=preset.cache_key if may_add and read < 1 else None,
        has_slots=preset.has_slots,
    )


def is_set_by_hand(settings: Settings) -> bool:
    """The study's `extra` has cache fields of its own, which ours could contradict."""
    return any(name.startswith(("cache_control", "prompt_cache", "session_id")) for name in settings.extra or ())


def with_cuts(messages: Sequence[Message], cuts: Sequence[Cut]) -> list[Message]:
    """The same text, in the parts that the cuts make."""
    cut = list(messages)
    for at in {each.message for each in cuts}:
        parts: list[str | Attachment] = []
        marked = []
        for number, part in enumerate(messages[at].parts or (messages[at].content,)):
            start = 0
            own = (each for each in cuts if (each.message, each.part) == (at, number))
            for each in sorted(own, key=lambda each: each.offset or math.inf):
                marked += [len(parts)] * each.is_marked
                if each.offset and isinstance(part, str):
                    parts.append(part[start : each.offset])
                    start = each.offset
            parts.append(part[start:] if isinstance(part, str) else part)
        cut[at] = replace(messages[at], parts=tuple(parts), breakpoints=tuple(marked))
    return cut


def mark_blocks(route: Route, blocks: list[dict[str, Any]], places: Sequence[int]) -> None:
    if mark := mark_of(route):
        for place in places:
            blocks[place][mark] = _MARKS[mark]


def cache_fields(route: Route, marks: CacheMarks) -> dict[str, Any]:
    """Of the body itself."""
    fields: dict[str, Any] = {"prompt_cache_options": {"mode": "explicit"}} if marks.is_explicit else {}
    name = quirks(route).cache_key
    return fields | {name: marks.key} if marks.key and name else fields
