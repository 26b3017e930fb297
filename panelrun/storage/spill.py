"""Values that may wait for long and in great numbers, such as replies that a slower judge has yet to read."""

import os
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import msgspec

HELD_BYTES = 16 << 20
V = TypeVar("V")


class SpillDict(MutableMapping[int, V]):
    """A dict that keeps its first few megabytes in memory, and each further value as an offset in a temporary file.

    Values come back as copies, read from JSON as the journal's are. The file is no record: a resumed run makes its own.
    """

    def __init__(self, kind: type[V]) -> None:
        self._encode, self._decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(kind).decode
        self._values: dict[int, bytes | int] = {}  # or an offset and a length in one number
        self._held = self._end = 0

    def __setitem__(self, key: int, value: V) -> None:
        if key in self._values:
            del self[key]
        content = self._encode(value)
        if self._held + len(content) > HELD_BYTES:
            with suppress(OSError):  # a full disk must not lose a reply halfway through being counted
                if os.pwrite(self._file, content, self._end) == len(content):
                    self._values[key] = self._end << 32 | len(content)
                    self._end += len(content)
                    return
        self._values[key] = content
        self._held += len(content)

    def __getitem__(self, key: int) -> V:
        if isinstance(found := self._values[key], int):
            found = os.pread(self._file, found & 0xFFFFFFFF, found >> 32)
        return self._decode(found)

    def __delitem__(self, key: int) -> None:
        if isinstance(found := self._values.pop(key), bytes):
            self._held -= len(found)
        if not self._values:
            self._end = 0

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def _file(self) -> int:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed when we are
        weakref.finalize(self, file.close)
        return file.fileno()
