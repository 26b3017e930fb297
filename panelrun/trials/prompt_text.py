"""A prompt as one string, in which shared prefixes are measured, and the way back to a place in its messages."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from panelrun.providers.attachments import attachment_tokens
from panelrun.providers.caching import mark_of
from panelrun.providers.wire import Cut, Message, Route, Settings

CHARACTERS_PER_TOKEN = 4
NEAR = 200  # characters; a prefix gives up so many for a better place to end, and one that adds fewer is not kept
_TOOLS_SIZE = 1200  # that a vendor adds to explain tools


class _Part(NamedTuple):
    start: int
    end: int
    message: int
    number: int
    may_split: bool
    may_mark: bool


class PromptText:
    """All that a cache compares, in order. An attachment takes the room of its tokens."""

    def __init__(self, route: Route, messages: Sequence[Message], settings: Settings) -> None:
        # A change in any of these makes another entry.
        lead = settings.tools, settings.tool_choice, settings.reasoning, settings.json_schema, settings.extra
        texts = [msgspec.json.encode(lead).decode() + " " * _TOOLS_SIZE * bool(settings.tools)] * any(lead)
        size = sum(map(len, texts))
        self._parts: list[_Part] = []
        for at, message in enumerate(messages):
            texts.append(f"\0{message.role[0]}")
            size += 2
            is_own = message.role in ("system", "user")
            may_mark = is_own or message.role == "tool"
            if not (may_mark or message.native or message.tool_calls or at == len(messages) - 1):
                may_mark = mark_of(route) == "cache_control"  # OpenAI takes none on an assistant's turn
            for number, part in enumerate(message.parts or (message.content,)):
                if isinstance(part, str):
                    text = part
                else:
                    text = part.sha256.ljust(CHARACTERS_PER_TOKEN * attachment_tokens(route, [part]).usual, "\0")
                is_solid = bool(text) and not text.isspace()
                self._parts.append(
                    _Part(size, size := size + len(text), at, number, is_own and text is part, may_mark and is_solid)
                )
                texts.append(text)
        self.text = "".join(texts)

    def depth_in_part(self, offset: int) -> int:
        """How far into a part the offset lies; 0 at either of its ends."""
        part = self._part_at(offset)
        return offset - part.start if part and part.start < offset < part.end else 0

    def start_of(self, message: int) -> int:
        return next((part.start for part in self._parts if part.message == message), len(self.text))

    def end_before(self, offset: int) -> int:
        """The last end of a part, up to the offset, that can carry a breakpoint. 0 if there is none."""
        return max((part.end for part in self._parts if part.end <= offset and part.may_mark), default=0)

    def boundary(self, offset: int) -> int:
        """Where a prefix that is shared up to the offset should end: after a line, or else before a space."""
        part, text = self._part_at(offset), self.text
        if not (part and part.may_split and self.depth_in_part(offset)):
            return self.end_before(offset)
        start = max(offset - NEAR, part.start)
        return text.rfind("\n", start, offset) + 1 or max(text.rfind(" ", start, offset), 0) or offset

    def without_blanks(self, boundaries: Iterable[int]) -> list[int]:
        """In order, and moved or dropped where one would leave a block of only white space, which an API rejects."""
        kept = [0]
        for offset in sorted(boundaries):
            if self.depth_in_part(offset) and (part := self._part_at(offset)):
                if not self.text[offset : part.end].strip():
                    offset = part.start + len(self.text[part.start : offset].rstrip()[:-1])
                if not self.text[max(part.start, kept[-1]) : offset].strip():
                    offset = self.end_before(part.start)
            elif offset:
                offset = self.end_before(offset)
            if offset > kept[-1]:
                kept.append(offset)
        return kept[1:]

    def cut(self, boundary: int) -> Cut:
        part = self._part_at(boundary)
        assert part
        return Cut(part.message, part.number, self.depth_in_part(boundary))

    def _part_at(self, offset: int) -> _Part | None:
        at = bisect_left(self._parts, offset, key=lambda part: part.end)
        return self._parts[at] if at < len(self._parts) else None


def shared_length(texts: Sequence[str]) -> int:
    """0 unless there are two to compare."""
    if len(texts) < 2:
        return 0
    first, last = min(texts), max(texts)
    low, high = 0, min(len(first), len(last))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if last.startswith(first[low:middle], low) else (low, middle - 1)
    return low
