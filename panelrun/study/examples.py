"""Few-shot examples: which rows of a table an item is shown, and which it may never be."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from panelrun.study.draws import draw_key, permutation
from panelrun.study.prompt_schema import ExamplesSpec
from panelrun.study.shuffle import Shuffle, list_entries
from panelrun.study.table import Table, column_name

EXAMPLES = "examples"  # the list in a template, and the column of its ids
_ROWS_KEPT = 20_000


class Examples:
    """Draws each item's examples from a table. Fewer examples are always the start of more."""

    def __init__(
        self, spec: ExamplesSpec, table: Table, bank: Table, seed: int, shuffle: Shuffle | None, asked: Collection[str]
    ) -> None:
        """`asked` names the item's columns that make it the question that it is."""
        self.spec, self.table = spec, table
        self._is_bank = table is bank
        self._seed, self._shuffle, self._asked = seed, shuffle, asked
        self._like, self._unlike = ([column_name(name) for name in names] for names in (spec.like, spec.unlike))
        for column in (*self._like, *self._unlike):
            table.column(column), bank.column(column)
        self.shown = lru_cache(_ROWS_KEPT)(self._shown)
        self._texts_of = lru_cache(_ROWS_KEPT)(lambda row: _texts(table.row(row).values()))

    def draw(self, item: Mapping[str, str], count: int) -> list[int]:
        """Rows of the table; fewer than `count` only if no more can be shown with this item."""
        pool = self._pools.get(tuple(_plain(item[column]) for column in self._like), ())
        order: Iterable[int] = range(len(pool))
        if self.spec.draw == "each_item":
            order = permutation(len(pool), draw_key(self._seed, "examples of", item["id"].strip()))
        asked, rows = _texts(item[column] for column in self._asked), list[int]()
        for at in order if count else ():
            if not self._gives_away(pool[at], item, asked):
                rows.append(pool[at])
                if len(rows) == count:
                    break
        return rows

    def _shown(self, row: int) -> Mapping[str, str]:
        example = self.table.row(row)
        return self._shuffle.shown(example, 0) if self._shuffle else example

    @cached_property
    def _pools(self) -> dict[tuple[str, ...], Sequence[int]]:
        """The rows that are alike in each `like` column. Only for `first` does the file's order decide theirs."""
        ids, rows = self.table.columns["id"], list(range(len(self.table)))
        if self.spec.draw != "first":
            rows.sort(key=lambda row: draw_key(self._seed, "example", ids[row].strip()))
        pools: dict[tuple[str, ...], list[int]] = {}
        for row in rows:
            pools.setdefault(tuple(_plain(self.table.columns[column][row]) for column in self._like), []).append(row)
        return dict(pools)

    def _gives_away(self, row: int, item: Mapping[str, str], asked: Counter[str]) -> bool:
        columns = self.table.columns
        if self._is_bank and columns["id"][row] == item["id"]:
            return True
        if any(_plain(columns[column][row]) == _plain(item[column]) != "" for column in self._unlike):
            return True
        # In whichever columns: a copy may have its options in another order, or its columns under other names.
        return bool(asked) and asked <= self._texts_of(row)


def listed_ids(ids: Iterable[str]) -> str:
    return json.dumps(list(ids), ensure_ascii=False)


def _plain(cell: str) -> str:
    return " ".join(cell.split()).casefold()


def _texts(cells: Iterable[str]) -> Counter[str]:
    texts: list[str] = []
    for cell in cells:
        entries = [cell]
        if cell.lstrip().startswith("["):
            with suppress(ValueError):
                entries = list_entries(cell)
        texts += filter(None, map(_plain, entries))
    return Counter(texts)
