"""A provider's prompt cache: which of a request's tokens are read from it, and which are written to it."""

import math
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from panelrun.simulator.config import Cache
from panelrun.simulator.exchange import CHARACTERS_PER_TOKEN, TOOL_PROMPT_TOKENS, Prompt, RejectedError, Request

MOST_BREAKPOINTS = 4
_MOST_ENTRIES = 200_000  # past this, those that have expired are dropped
_EXPLICIT_OPENAI = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_ATTACHMENT_TOKENS, _TURN_TOKENS = 85, 3
_LEAST_FOR_CLAUDE = (  # the first that matches
    (r"haiku-4|opus-4[-.][56]", 4096),
    (r"opus-4[-.]7|3[-.]5-haiku|3-haiku", 2048),
    (r"(opus|fable|mythos|haiku)-5|sonnet-5[-.]5", 512),
    ("", 1024),
)


class _Vendor(NamedTuple):
    least_tokens: int
    life: float  # seconds
    step: int = 0  # tokens, where any prefix is kept; 0 where only those that end at a breakpoint are
    lookback: int = 0  # how many blocks a breakpoint looks at for an entry, its own included


_IMPLICIT = (
    (r"^(openai/)?(gpt-(4o|4\.1|5)|o\d)", _Vendor(1024, 300, step=128)),
    (r"gemini-2", _Vendor(2048, 300, step=128)),  # Google states neither a life nor a step
    (r"gemini", _Vendor(4096, 300, step=128)),
    (r"deepseek", _Vendor(64, 3600, step=64)),
)


class _Prefix(NamedTuple):
    key: int
    tokens: int
    is_marked: bool = False


class CacheUse(NamedTuple):
    """What one request does with the cache, once it is accepted."""

    read: int  # tokens
    written: int  # that are billed as a write
    keys: tuple[int, ...]  # of the entries that it refreshes or makes
    life: float
    at_breakpoints: bool


class PromptCache:
    """One model's entries. Each can be read from when its writer is answered, and lives from its latest request."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[float, float]] = {}  # readable from, and until
        self._sweep_at = _MOST_ENTRIES

    def use(self, request: Request, prompt: Prompt, input_tokens: int, config: Cache) -> CacheUse | None:
        # The line of a batch has no path of its own.
        is_claude = "claude" in prompt.model or b"anthropic-version" in request.headers
        if not is_claude and _EXPLICIT_OPENAI.search(prompt.model):
            vendor, mark = _Vendor(1024, 1800, lookback=1 << 30), "prompt_cache_breakpoint"
        elif b'"prompt_cache_breakpoint"' in request.body or b'"prompt_cache_options"' in request.body:
            raise RejectedError("bad_request", "Explicit prompt caching is not supported on this model.")
        elif is_claude and b'"cache_control"' in request.body:
            least = next(tokens for pattern, tokens in _LEAST_FOR_CLAUDE if re.search(pattern, prompt.model))
            vendor, mark = _Vendor(least, 300, lookback=20), "cache_control"
        elif input_tokens >= 64 and (found := [each for name, each in _IMPLICIT if re.search(name, prompt.model)]):
            vendor, mark = found[0], ""
        else:
            return None
        prefixes = _blocks(request.body, mark, input_tokens) if mark else list(_steps(prompt, vendor.step))
        least, now = config.least_tokens or vendor.least_tokens, time.monotonic()
        marked = [at for at, each in enumerate(prefixes) if each.is_marked and least <= each.tokens <= input_tokens]
        seen = {at for end in marked for at in range(max(end - vendor.lookback + 1, 0), end)} if mark else set()
        hits = [prefixes[at] for at in sorted({*marked, *seen}) if self._is_readable(prefixes[at].key, now)]
        read = hits[-1].tokens if hits else 0
        written = prefixes[marked[-1]].tokens - read if marked and mark else 0
        keys = (*(prefixes[at].key for at in marked), *(hit.key for hit in hits[-1:]))
        return CacheUse(read, written, keys, config.life or vendor.life, bool(mark))

    def keep(self, use: CacheUse, seconds: float) -> None:
        """For a request that is answered in so many seconds."""
        now, entries = time.monotonic(), self._entries
        for key in use.keys:
            start, end = entries.get(key, (math.inf, 0.0))
            entries[key] = min(start if end > now else math.inf, now + seconds), now + use.life
        if len(entries) > self._sweep_at:
            self._entries = {key: span for key, span in entries.items() if span[1] > now}
            self._sweep_at = max(2 * len(self._entries), _MOST_ENTRIES)

    def _is_readable(self, key: int, now: float) -> bool:
        start, end = self._entries.get(key, (math.inf, 0.0))
        return start <= now < end


def _steps(prompt: Prompt, step: int) -> Iterator[_Prefix]:
    text = "".join(f"{message.role:12}{message.shown}" for message in prompt.messages)
    key, size = hash(prompt.has_tools), step * CHARACTERS_PER_TOKEN
    for end in range(size, len(text) + 1, size):
        key = hash((key, text[end - size : end]))
        yield _Prefix(key, end // CHARACTERS_PER_TOKEN, True)


def _blocks(raw: bytes, mark: str, input_tokens: int) -> list[_Prefix]:
    """The prefix that ends with each block. It matches only if it is cut into the same blocks."""
    body = msgspec.json.decode(raw)
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    if system := body.get("system") or body.get("instructions"):
        turns = [{"role": "system", "content": system}, *turns]
    key = hash(repr([body.get(name) for name in ("tools", "tool_choice", "thinking", "prompt_cache_key")]))
    size, prefixes = CHARACTERS_PER_TOKEN * TOOL_PROMPT_TOKENS * bool(body.get("tools")), []
    for turn in turns:
        key, size = hash((key, turn.get("role"))), size + CHARACTERS_PER_TOKEN * _TURN_TOKENS
        content = turn.get("content") or turn.get("output") or repr(turn)
        block: dict[str, Any]
        for block in [{"text": content}] if isinstance(content, str) else content:
            is_marked, text = block.pop(mark, None) is not None, block.get("text", block.get("content"))
            if mark == "cache_control" and "type" in block and "text" in block and not block["text"].strip():
                raise RejectedError("bad_request", "messages: text content blocks must contain non-whitespace text")
            key = hash((key, text or repr(block)))
            size += len(text) if text else CHARACTERS_PER_TOKEN * _ATTACHMENT_TOKENS
            prefixes.append(_Prefix(key, min(size // CHARACTERS_PER_TOKEN, input_tokens), is_marked))
    if mark == "cache_control":
        marks_last = mark in body
    else:
        marks_last = body.get("prompt_cache_options", {}).get("mode") != "explicit"
    if marks_last or prefixes[-1].is_marked:
        prefixes[-1] = _Prefix(key, input_tokens, True)
    marked = [at for at, each in enumerate(prefixes) if each.is_marked]
    if len(marked) > MOST_BREAKPOINTS and mark == "cache_control":
        raise RejectedError("bad_request", f"A maximum of {MOST_BREAKPOINTS} blocks may have cache_control.")
    for at in marked[:-MOST_BREAKPOINTS]:  # OpenAI writes only the latest
        prefixes[at] = prefixes[at]._replace(is_marked=False)
    return prefixes
