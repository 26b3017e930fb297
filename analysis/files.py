"""An item bank or other file in the database: typed for SQL, and as written for export."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from panelrun.analysis.database import Bulk, Database, private
from panelrun.analysis.sql import quote
from panelrun.analysis.values import label_key
from panelrun.study.table import Table

ROW, SPELLING = quote(private("row")), quote(private("spelling"))


@dataclass(frozen=True)
class LoadedFile:
    """A private table with a column `position`, and for each of the file's columns the names that it has there."""

    name: str
    typed: dict[str, str]
    written: dict[str, str]  # only where the typed value would not be exported as it was written, such as 1.10
    row_bytes: int
    bulk: Bulk | None


def load_file(database: Database, name: str, table: Table, given: Mapping[str, Sequence[Any]] = {}) -> LoadedFile:
    """`given` holds further text columns."""
    types = {"position": "BIGINT"}
    values: list[Iterable[Any]] = [range(len(table))]
    typed, written = {}, {}
    file_types = table.sql_types() | dict.fromkeys(given, "VARCHAR")
    for position, (column, type_name) in enumerate(file_types.items()):
        typed[column] = f"typed{position}"
        types[typed[column]] = type_name
        if type_name == "VARCHAR":  # streamed, since text is what takes the memory
            values.append(given[column] if column in given else table.each_sql_value(column))
            continue
        values.append(converted := table.sql_values(column))
        if not _exports_as_written(converted, table.columns[column]):
            written[column] = f"written{position}"
            types[written[column]] = "VARCHAR"
            values.append(text or None for text in table.columns[column])
    size = database.store_rows(name, types, zip(*values, strict=True))
    return LoadedFile(name, typed, written, size // max(1, len(table)), Bulk.of(size, len(table)))


def stored_rows(name: str, table: Table, *, spelling: str = "NULL") -> str:
    """SQL for a loaded file under its own column names, with each row's index as ROW and `spelling` as SPELLING."""
    columns = (f"typed{position} AS {quote(column)}" for position, column in enumerate(table.columns))
    return f"(SELECT position AS {ROW}, {spelling} AS {SPELLING}, {', '.join(columns)} FROM {quote(name)})"


def stored_spelling(database: Database, name: str, table: Table, column: str) -> str | None:
    """Where a loaded file has a column as text. Nowhere if each of its numbers has just the usual spelling."""
    position = list(table.columns).index(column)
    stored = f"typed{position}" if table.sql_types()[column] == "VARCHAR" else f"written{position}"
    return stored if stored in database.columns(name) else None


def _exports_as_written(values: Sequence[Any], texts: Sequence[str]) -> bool:
    # Python and DuckDB write exponents differently, so a number that has one is never taken to be safe.
    distinct = ((value, text) for text, value in dict(zip(texts, values, strict=True)).items())
    return all(
        text == (repr(value).replace("e", "") if isinstance(value, float) else label_key(value) or "")
        for value, text in distinct
    )
