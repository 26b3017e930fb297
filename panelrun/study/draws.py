"""Seeded draws that decide what a prompt holds, and an item as a call sees it after them.

A draw is part of a registered request, so it must come out the same for ever. It therefore uses SHA-256 alone: Python
and NumPy may change their generators' shuffles.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from panelrun.study.table import Row


class ShownItem(Row):
    """An item as if its file had its options in the order that was drawn."""

    __slots__ = ("examples", "order", "original")

    def __init__(self, original: Mapping[str, str]) -> None:
        super().__init__(original)
        self.original = original
        self.order: dict[int, int] = {}  # from each position that shows an option, to its position in the file
        self.examples: Sequence[Mapping[str, str]] = ()


def draw_key(*names: object) -> bytes:
    """The same only for the same names, wherever one of them ends and the next begins."""
    return hashlib.sha256("".join(f"{len(name)}:{name}" for name in map(str, names)).encode()).digest()


def permutation(size: int, key: bytes) -> Iterator[int]:
    """Fisher and Yates's shuffle of 0 to size - 1. It costs only as much as is taken from it."""
    moved: dict[int, int] = {}
    for at in range(size):
        other = at + int.from_bytes(hashlib.sha256(b"%b%d" % (key, at)).digest()) % (size - at)
        yield moved.get(other, other)
        moved[other] = moved.get(at, at)
