"""Where a request is cut, so that what it shares with others comes out as the same pieces.

The parts are always slices of the body, so a poor cut can only waste space.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import AnyStr

import msgspec

from panelrun.providers.wire import ATTACHMENT_MARK, Message
from panelrun.storage.pieces import Parts, Piece

LONG = 1000  # characters; shorter text stays in its request
# A value this long is cut around, since the words between values are often the same for every item.
_DISTINCTIVE = 12
_OPENING = 32


def cut(
    body: bytes,
    messages: Sequence[Message],
    own_texts: Iterable[str],
    values: Iterable[object],
    attached: Mapping[str, Piece],
) -> Parts | None:
    """None if it has no long text and no attachment.

    `own_texts` are the stage's, `values` those of this row, and `attached` has the pieces for the body's marks.
    """

    def between(stretch: bytes) -> Parts:
        texts = enumerate(map(bytes.decode, stretch.split(ATTACHMENT_MARK)))
        return [copy(attached[text]) if at % 2 else text for at, text in texts if text]

    parts: Parts = []
    end = 0
    for start, content in sorted(_long_text(body, messages, (*own_texts, *values))):
        if start >= end:
            parts += [*between(body[end:start]), Piece.of(content)]
            end = start + len(content)
    return parts + between(body[end:]) if parts or attached else None


def _long_text(body: bytes, messages: Sequence[Message], values: Iterable[object]) -> Iterator[tuple[int, bytes]]:
    """Where each long run of the messages' text starts in the body, and its bytes there."""
    texts = [part for message in messages for part in message.parts or (message.content,) if isinstance(part, str)]
    if not (long := [text for text in texts if len(text) >= LONG]):
        return
    stripped = (each.strip() for each in values if isinstance(each, str))  # a template may trim them
    known, end = sorted((each for each in stripped if len(each) >= _DISTINCTIVE), key=len, reverse=True), 0
    for run in (run for text in long for run in _long_runs(text, known)):
        content = msgspec.json.encode(run)[1:-1]
        # Mostly in order, but a format may put the system's message last.
        if (start := _find(body, content, end)) >= 0 or (start := _find(body, content, 0)) >= 0:
            yield start, content
            end = start + len(content)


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
