"""Tables that SQL did not make: a file's, typed for SQL and as written for export, and a Python function's."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from panelrun.analysis.tables.database import Bulk, Database, private
from panelrun.analysis.tables.sql import quote
from panelrun.analysis.tables.values import UNKNOWN, common_type, label_key, sql_type
from panelrun.study.table import Table

CELL, SPELLING = quote(private("cell")), quote(private("spelling"))  # a value, and its text as written
LONG_CELL, LONG_COLUMN = 1000, 2_000_000  # characters; such text stays in the study until a query reads it
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class LoadedFile:
    """A private table with a column `position`, and for each of the file's columns the names that it has there."""

    name: str
    typed: dict[str, str]
    written: dict[str, str]  # only where the typed value would not be exported as it was written, such as 1.10
    lookups: dict[str, str]  # for a column of long text, the SQL function that gives it by `position`
    row_bytes: int
    bulk: Bulk | None
    table: Table


@dataclass(frozen=True)
class FileColumn:
    """One column of one of the study's files."""

    file: LoadedFile
    name: str
    kind: str  # its SQL type

    @property
    def cells(self) -> str:
        """SQL for the file's private table, with this column also as CELL and SPELLING."""
        typed, written = self.file.typed[self.name], self.file.written.get(self.name)
        spelling = f"trim({written or typed}::VARCHAR)"
        if self.name in self.file.lookups:  # `trim` is slow, and so long a cell is no label
            spelling = f"if(strlen({typed}) > {LONG_CELL}, {typed}, {spelling})"
        return f"(SELECT *, {typed} AS {CELL}, {spelling} AS {SPELLING} FROM {quote(self.file.name)})"

    def place(self, row: int, other_row: int | None = None) -> str:
        """One cell or two, as a person finds them."""
        table, cells = self.file.table, self.file.table.columns[self.name]
        first = f"{table.place(row)}: {cells[row][:80]!r} in column {self.name!r}"
        if other_row is None:
            return first
        return f"{first} and {cells[other_row][:80]!r} in {table.place(other_row, beside=row)}"

    def declare(self, option: str) -> str:
        return f"{'move the items to a file and ' * self.file.table.is_inline}write `{option}` beside `file:`"

    def typed_as(self, kind: str) -> str:
        key = json.dumps(self.name, ensure_ascii=False) if re.search(r"\W", self.name) else self.name
        return f"types: {{{key}: {kind}}}"


def load_file(database: Database, name: str, table: Table, given: Mapping[str, Sequence[Any]] = {}) -> LoadedFile:
    """`given` holds further text columns."""
    types = {"position": "BIGINT"}
    values: list[Iterable[Any]] = [range(len(table))]
    typed, written, lookups, long_bytes = {}, {}, {}, 0
    file_types = table.sql_types() | dict.fromkeys(given, "VARCHAR")
    for position, (column, type_name) in enumerate(file_types.items()):
        typed[column] = f"typed{position}"
        types[typed[column]] = type_name
        if type_name == "VARCHAR" and column not in given and (size := _long_bytes(table.columns[column])):
            types[typed[column]], long_bytes = "BIGINT", long_bytes + size
            lookups[column] = database.lookup(partial(table.sql_value, column))
            values.append(range(len(table)))
            continue
        if type_name == "VARCHAR":  # streamed, since text is what takes the memory
            values.append(given[column] if column in given else table.each_sql_value(column))
            continue
        values.append(converted := table.sql_values(column))
        if not _exports_as_written(converted, table.columns[column]):
            written[column] = f"written{position}"
            types[written[column]] = "VARCHAR"
            values.append(text or None for text in table.columns[column])
    by_typed_name = {typed[column]: function for column, function in lookups.items()}
    size = database.store_rows(name, types, zip(*values, strict=True), by_typed_name, long_bytes)
    return LoadedFile(name, typed, written, lookups, size // max(1, len(table)), Bulk.of(size, len(table)), table)


def _long_bytes(cells: Sequence[str]) -> int:
    """Roughly its size, if it is a large column of long text."""
    some = range(0, len(cells), len(cells) // 64 + 1)
    mean = sum(len(cells[row]) for row in some) // len(some)
    return mean * len(cells) if mean >= LONG_CELL and mean * len(cells) >= LONG_COLUMN else 0


def _exports_as_written(values: Sequence[Any], texts: Sequence[str]) -> bool:
    # Python and DuckDB write exponents differently, so a number that has one is never taken to be safe.
    distinct = ((value, text) for text, value in dict(zip(texts, values, strict=True)).items())
    return all(
        text == (repr(value).replace("e", "") if isinstance(value, float) else label_key(value) or "")
        for value, text in distinct
    )


class _Tables(Mapping[str, Rows]):
    """What the function is given: each table's rows by its name, fetched when asked for."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Rows]) -> None:
        self._names = list(names)
        self._fetch = fetch
        self._fetched: dict[str, Rows] = {}

    def __getitem__(self, name: str) -> Rows:
        if name not in self._fetched:
            self._fetched[name] = self._fetch(name)
        return self._fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def store_python_table(
    database: Database,
    name: str,
    function: Callable[..., Any],
    names: Iterable[str],
    fetch: Callable[[str], Rows],
    if_empty: Mapping[str, str] | None = None,
) -> None:
    """With no rows to name its columns, it has those of `if_empty`."""
    made = function(_Tables(names, fetch))
    rows = list(made) if isinstance(made, Iterable) else [made]
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("it must return or yield one dict for each row")
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if not all(isinstance(column, str) and column for column in columns):
        raise TypeError("the keys of each row must be column names")
    types = {column: common_type(sql_type(row.get(column)) for row in rows) for column in columns}
    types = types or dict(if_empty or {private("empty"): UNKNOWN})
    database.store_rows(name, types, ([row.get(c) for c in columns] for row in rows))
