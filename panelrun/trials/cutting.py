"""Where a request is cut, so that what it shares with others comes out as the same pieces.

The parts are always slices of the body, so a poor cut can only waste space.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import AnyStr

import msgspec

from panelrun.providers.wire import Message
from panelrun.storage.pieces import Parts, Piece

LONG = 1000  # characters; shorter text stays in its request
# A value this long is cut around, since the words between values are often the same for every item.
_DISTINCTIVE = 12
_OPENING = 32


def cut(body: bytes, messages: Sequence[Message], own_texts: Iterable[str], values: Iterable[object]) -> Parts | None:
    """None if it has no long text. `own_texts` are the stage's, and `values` those of this row."""
    texts = [part for message in messages for part in message.parts or (message.content,) if isinstance(part, str)]
    if not (long := [text for text in texts if len(text) >= LONG]):
        return None
    stripped = (each.strip() for each in (*own_texts, *values) if isinstance(each, str))  # a template may trim them
    known = sorted((each for each in stripped if len(each) >= _DISTINCTIVE), key=len, reverse=True)
    found, end = [], 0
    for run in (run for text in long for run in _long_runs(text, known)):
        content = msgspec.json.encode(run)[1:-1]
        # Mostly in order, but a format may put the system's message last.
        if (start := _find(body, content, end)) >= 0 or (start := _find(body, content, 0)) >= 0:
            found.append((start, content))
            end = start + len(content)
    parts: Parts = []
    end = 0
    for start, content in sorted(found):
        if start >= end:
            parts += [body[end:start].decode(), Piece.of(content)]
            end = start + len(content)
    return [part for part in (*parts, body[end:].decode()) if part] if parts else None


def _long_runs(text: str, known: Sequence[str]) -> Iterator[str]:
    """In order, the known texts that it holds and what lies between them. Each is cut at the longest first."""
    waiting = [(text, 0)]
    while waiting:
        run, first = waiting.pop()
        if len(run) < LONG:
            continue
        for index in range(first, len(known)):
            if (start := _find(run, each := known[index], 0)) >= 0:
                waiting += [(run[start + len(each) :], index), (each, len(known)), (run[:start], index + 1)]
                break
        else:
            yield run


def _find(whole: AnyStr, part: AnyStr, start: int) -> int:
    """By its opening first: `find` takes long to prepare for a long needle."""
    if len(part) > len(whole) - start:
        return -1
    start = whole.find(part[:_OPENING], start)
    return start if start < 0 or whole.startswith(part, start) else whole.find(part, start)
