"""What a study says of a table's rows: several files as one, their ids, and a seeded subset."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, takewhile
from typing import overload

from panelrun.errors import InputError
from panelrun.study.file_schema import FileSource, Subset
from panelrun.study.files import is_glob
from panelrun.study.readers.columns import cells_at
from panelrun.study.readers.packed import BLOCK_ROWS, Packer, check_size
from panelrun.study.table import FILE_STRIDE, ID, Table, column_name, first_empty

_SOURCE = "source"
_OWN_ID = "id_in_file"


class _JoinedColumn(Sequence[str]):
    """The same column of several files, read in place."""

    def __init__(self, parts: list[Sequence[str]], starts: list[int]) -> None:
        self._parts, self._starts = parts, starts

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._parts)


def joined(parts: list[Table], source: FileSource, *, is_several: bool) -> Table:
    """One below the other, with a column for the file. A cell is empty where its file lacks the column."""
    if not (is_several or source.source_column):
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.columns)
    starts = list(accumulate(map(len, parts), initial=0))
    check_size(source.name, starts[-1], len(names))
    if (own := column_name(source.source_column or _SOURCE)) in names:
        raise InputError(
            f"{source.name} has a column {own!r} of its own; name the column for each row's file with `source_column:`"
        )
    if stray := next((part for part in parts if part.columns.keys().isdisjoint(parts[0].columns)), None):
        raise InputError(
            f"{stray.name} and {parts[0].name} have no column in common; if they have no header, "
            "name their columns with `columns: [a, b, …]`"
        )
    folder = _fixed_folder(source)
    columns = {name: [part.columns.get(name) or [""] * len(part) for part in parts] for name in names}
    columns[own] = [[part.name.removeprefix(folder)] * len(part) for part in parts]
    return replace(
        parts[0],
        name=source.name,
        columns={name: _JoinedColumn(cells, starts) for name, cells in columns.items()},
        positions=array("Q", (at * FILE_STRIDE + row for at, part in enumerate(parts) for row in part.positions)),
        semicolons=any(part.semicolons for part in parts),
        parts=[(part.name, part.unit) for part in parts],
        lacking={name: part.name for part in parts for name in names.keys() - part.columns.keys()},
    )


def _fixed_folder(source: FileSource) -> str:
    """What all the written names start with. It does not depend on which files a glob happens to match."""
    folders = [[*takewhile(lambda part: not is_glob(part), name.rstrip("/").split("/")[:-1])] for name in source.file]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))
    return "".join(f"{parts[0]}/" for parts in shared)


def identified(table: Table, source: FileSource, *, number: bool) -> Table:
    """With the ids that the study names or, where the table has none and may be numbered, with its rows' numbers."""
    if source.id and [*map(column_name, source.id)] != [ID]:
        ids = _names(table, source.id, "id")
    elif source.number_rows or (number and not source.id and ID not in table.columns):
        if "item_id" in table.columns and not source.number_rows:  # SQL would take the numbers for these
            raise InputError(f"{table.name} has `item_id` but no `id`; write `id: item_id`, or `number_rows: true`")
        ids = _numbers(len(table))
    else:
        if source.id:
            table.column(ID)
        return table
    if ID in table.columns and _OWN_ID in table.columns:
        raise InputError(f"{table.name} has both `id` and `{_OWN_ID}`, so its own ids have no place; rename one")
    others = {_OWN_ID if name == ID else name: cells for name, cells in table.columns.items()}
    declared = table.declared
    if ID in table.columns:
        declared = replace(declared, types={**declared.types, _OWN_ID: "text"})
    return replace(table, columns={ID: ids, **others}, declared=declared, is_numbered=not source.id)


def _names(table: Table, paths: list[str], option: str) -> Sequence[str]:
    """The values at one path, or those at several with `/` between them."""
    columns = [cells_at(table, path) for path in paths]
    for path, cells in zip(paths, columns, strict=True):
        if (row := first_empty(cells)) is not None:
            raise InputError(f"{table.place(row)}: {path!r}, which `{option}` names, is empty")
    return columns[0] if len(columns) == 1 else ["/".join(map(str.strip, row)) for row in zip(*columns, strict=True)]


def _numbers(count: int) -> Sequence[str]:
    packer = Packer("the rows' numbers", "row")
    for start in range(1, count + 1, BLOCK_ROWS):
        block = range(start, min(start + BLOCK_ROWS, count + 1))
        packer.add({ID: list(map(str, block))}, block)
    return packer.columns()[ID]


def drawn(table: Table, subset: Subset | None, key: str = ID) -> Table:
    """The items or clusters whose seeded hashes come first, so that a larger subset holds a smaller one."""
    if subset is None:
        return table
    if subset.cluster or (key in table.columns and not (table.is_numbered and table.parts)):
        units = [name.strip() for name in _names(table, subset.cluster or [key], "subset")]
    else:  # by the place in its own file, since a row's number depends on the order of the files
        names = sorted(name for name, _ in table.parts)
        ranks = [bisect_right(names, name) for name, _ in table.parts] or [1]
        units = [f"{ranks[position // FILE_STRIDE]}/{position % FILE_STRIDE}" for position in table.positions]
    distinct = set(units)
    if subset.count > len(distinct):
        what = "clusters" if subset.cluster else "items"
        raise InputError(f"`subset` asks for {subset.count:,} {what}, and {table.name} has {len(distinct):,}")
    ranked = sorted(distinct, key=lambda unit: hashlib.sha256(json.dumps([subset.seed, unit]).encode()).digest())
    chosen = set(ranked[: subset.count])
    return replace(table.take([row for row, unit in enumerate(units) if unit in chosen]), whole=table)
