"""A stage's rows, grouped by how their prompts start. Groups nest: a rubric, then a document, then a question."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from panelrun.trials.prompt_text import NEAR, shared_length
from panelrun.trials.trials import Origin

WITNESSES, MOST_LEVELS = 12, 6
# A prefix is common if its calls keep it alive in any order: it has a large share, or a fair one and many rows.
LARGE_SHARE, FAIR_SHARE, MANY_ROWS = 1 / 8, 1 / 64, 50

Numbers = NDArray[np.int64]


class Rows(NamedTuple):
    """What is grouped."""

    numbers: Numbers  # in rising order
    calls: Callable[[], NDArray[Any]]  # the calls that each has still to send
    origin: Callable[[int], Origin]  # by its place here

    def sample(self, most: int, among: Numbers | None = None) -> list[Origin]:
        places = np.arange(len(self.numbers)) if among is None else among
        spread = np.linspace(0, len(places) - 1, min(most, len(places))).round().astype(int)
        return [self.origin(place) for place in places[spread].tolist()]


@dataclass(eq=False, slots=True)
class Group:
    """Rows whose prompts start alike for longer than those of the group above."""

    number: int
    above: "Group | None"
    witnesses: list[Origin]  # what these share is taken to be what all do
    calls: float
    is_common: bool

    @property
    def line(self) -> list["Group"]:
        """From the widest group down to this one."""
        return [*(self.above.line if self.above else ()), self]


class PrefixGroups:
    """Only hashes are kept, so a prompt is rendered once for each level that it is in."""

    def __init__(self, rows: Rows, text: Callable[[Origin], str], least: int, *, keeps_many: bool) -> None:
        """`least` characters make a prefix. A server that `keeps_many` prefixes lets the common ones take turns."""
        self._rows, self._text, self._least, self._keeps_many = rows, text, least, keeps_many
        self._group_of = np.full(len(rows.numbers), -1)
        self.all: list[Group] = []

    @cached_property
    def _counts(self) -> NDArray[Any]:
        return self._rows.calls()

    @cached_property
    def calls(self) -> float:
        return float(self._counts.sum())

    def find(self) -> None:
        self._divide(np.arange(len(self._group_of)), None)

    def line(self, row: int) -> list[Group]:
        numbers = self._rows.numbers
        at = int(numbers.searchsorted(row))
        is_grouped = at < len(numbers) and numbers[at] == row and self._group_of[at] >= 0
        return self.all[self._group_of[at]].line if is_grouped else []

    def is_common(self, calls: float, rows: int = 1) -> bool:
        if not self._keeps_many:
            return calls >= self.calls
        return calls > self.calls * (FAIR_SHARE if rows >= MANY_ROWS else LARGE_SHARE)

    def together(self, rows: Numbers, *, by_row: bool) -> Numbers:
        """Takes the rows of calls in their order of sending, and gives the calls' places in a new order.

        A group that is not common goes whole, at a place that does not depend on its size. Nothing else moves.
        """
        groups = self._group_of[self._rows.numbers.searchsorted(rows).clip(max=len(self._group_of) - 1)]
        keys = [_turns(rows if by_row else np.arange(len(rows)))]
        for level in reversed(self.levels):
            keys.append(np.where(level[groups] < 0, keys[-1], _turns(level[groups])))
        return np.lexsort(keys)

    @cached_property
    def levels(self) -> list[Numbers]:
        """Of the groups that are not common, widest first: the one that each group is in, then -1 for no group."""
        lines = [*([each.number for each in group.line if not each.is_common] for group in self.all), []]
        return [np.array(level) for level in zip_longest(*lines, fillvalue=-1)]

    def _divide(self, members: Numbers, group: Group | None) -> None:
        witnesses = self._rows.sample(WITNESSES, members)
        length = shared_length([*filter(None, map(self._text, witnesses))])
        if length >= self._least:
            calls = float(self._counts[members].sum())
            group = Group(len(self.all), group, witnesses, calls, self.is_common(calls, len(members)))
            self._group_of[members] = group.number
            self.all.append(group)
        if len(members) <= 2 or (group and len(group.line) == MOST_LEVELS):
            return
        size = max(self._least, length + NEAR)
        texts = (self._text(self._rows.origin(at)) for at in members.tolist())
        keys = np.fromiter((hash(text[:size]) if len(text) >= size else 0 for text in texts), np.int64, len(members))
        order = np.argsort(keys, kind="stable")
        kinds, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        shared = np.flatnonzero((sizes > 1) & (sizes < len(members)) & (kinds != 0))
        for kind in sorted(shared.tolist(), key=lambda kind: order[starts[kind]]):  # a hash differs between processes
            self._divide(members[order[starts[kind] : starts[kind] + sizes[kind]]], group)


def _turns(kinds: Numbers) -> NDArray[np.float64]:
    """For each, when its kind goes. This follows the first of the kind, so that a floor's test has its calls early.

    The first of many comes sooner than the first of few, which would send large kinds early. As exponential waiting
    times, the least of n draws times n is like one draw. Neighbours of one kind count as one draw.
    """
    _, first, kind = np.unique(kinds, return_index=True, return_inverse=True)
    draws = np.bincount(kind[np.diff(kind, prepend=-1) != 0])
    turns: NDArray[np.float64] = -np.log1p(-(first + 0.5) / len(kinds)) * draws
    return turns[kind]
