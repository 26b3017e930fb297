"""The rows that a table gives a stage: computed from usable replies alone, numbered, and each named by its content."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from panelrun.analysis.tables.database import Database, private
from panelrun.analysis.tables.files import LoadedFile
from panelrun.analysis.tables.sql import SqlError, as_label, literal, quote, quote_all
from panelrun.analysis.tables.values import UNKNOWN
from panelrun.readings import ROW_ID

_ROW, _ITEM_ROW, _PLACE, _DIGEST = (quote(private(name)) for name in ("row", "item_row", "place", "digest"))
# An amendment renumbers trials, and only a simulated run's tables say that they are.
_NO_PART_OF_A_ROW = re.compile(r"(?i)(.*_)?trial(_.*)?|simulated")
_FETCHED = 64


class RowsError(SqlError):
    """A table's rows are not such as a stage can take."""


@dataclass(frozen=True)
class StageRows:
    """A private table of a stage's rows, numbered by item and then by id."""

    database: Database
    name: str

    @property
    def types(self) -> dict[str, str]:
        """Of the row's cells, as they are once they have been through JSON."""
        columns = self.database.columns(self.name).items()
        return {name: _json_type(kind) for name, kind in columns if not name.startswith(private(""))}

    @property
    def ids(self) -> str:
        return f"SELECT {ROW_ID} FROM {quote(self.name)}"

    @property
    def origins(self) -> str:
        """SQL for each one's `row`, `item_row`, `row_id` and `cells`."""
        cells = ", ".join(f"{name}: {name}" for name in quote_all(self.types))
        listed = f"{_ROW} AS row, {_ITEM_ROW} AS item_row, {ROW_ID}, to_json({{{cells}}}) AS cells"
        return f"SELECT {listed} FROM {quote(self.name)}"

    def by_item(self) -> dict[int, int]:
        """How many each item has, by its row in the bank."""
        return dict(self.database.rows(f"SELECT {_ITEM_ROW}, count(*) FROM {quote(self.name)} GROUP BY 1"))

    def read(self, condition: str = "true") -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Each one's number, item row and cells, a few at a time."""
        with self.database.connection.cursor() as cursor:
            cursor.execute(f"SELECT row, item_row, cells FROM ({self.origins}) WHERE {condition}")
            while some := cursor.fetchmany(_FETCHED):
                yield from ((row, item, json.loads(cells, parse_constant=lambda _: None)) for row, item, cells in some)


def numbered_rows(database: Database, table: str, bank: LoadedFile, *, only_ids: bool) -> str:
    """SQL for `StageRows`. Only ids are sorted and joined, so that long text streams through."""
    types = {name: kind for name, kind in database.columns(table).items() if not name.startswith(private(""))}
    if not types:  # a Python table with no row to name its columns
        return f"SELECT 0 AS {_ROW}, 0 AS {_ITEM_ROW}, '' AS {ROW_ID} WHERE false"
    if "item_id" not in map(str.lower, types):
        raise RowsError(
            f"{table} has no column item_id, so nothing would say which rows share an item; keep the item_id of "
            "the replies in it"
        )
    items = f"SELECT position, {bank.typed['id']} AS id FROM {quote(bank.name)}"
    placed = f"(SELECT *, row_number() OVER () AS {_PLACE} FROM {quote(table)})"
    own = f"SELECT {_PLACE}, item_id::VARCHAR AS id, {_digest(types)} AS {_DIGEST} FROM {placed}"
    database.store(keys := private("row ids"), f"FROM ({own}) LEFT JOIN ({items}) USING (id)")
    for (stray,) in database.rows(f"SELECT id FROM {quote(keys)} WHERE position IS NULL LIMIT 1"):
        shown = "no item_id" if stray is None else f"the item_id {stray[:80]!r}, which is no item of its stages"
        raise RowsError(f"a row of {table} has {shown}; keep the item_id of the replies as it is")
    ids = (
        f"SELECT {_PLACE}, position AS {_ITEM_ROW}, "
        f"row_number() OVER (ORDER BY position, {_DIGEST}, {_PLACE}) - 1 AS {_ROW}, "
        f"{_DIGEST} || '-' || row_number() OVER (PARTITION BY {_DIGEST} ORDER BY {_PLACE}) AS {ROW_ID} "
        f"FROM {quote(keys)}"
    )
    if only_ids:
        return f"SELECT * EXCLUDE ({_PLACE}) FROM ({ids})"
    cells = quote_all(name for name in types if name.lower() not in ("item_id", ROW_ID, "simulated"))
    listed = ", ".join([_ROW, _ITEM_ROW, f"ids.{ROW_ID}", "own.item_id::VARCHAR AS item_id", *cells])
    return f"SELECT {listed} FROM {placed} AS own JOIN ({ids}) AS ids USING ({_PLACE})"


def _digest(types: Mapping[str, str]) -> str:
    """Of a row's names and values. Other rows can give a Python table a column, or make 1 a 1.0, so neither counts."""
    cells = []
    for name in sorted(types, key=str.lower):
        if not _NO_PART_OF_A_ROW.fullmatch(name):
            kind, column = _json_type(types[name]), quote(name)
            if kind == "DOUBLE":
                column = as_label(f"{column}::DOUBLE")
            elif kind.endswith(("]", "JSON")):
                column = f"to_json({column})"
            cells.append(f"md5({literal(name.lower())}) || md5({column}::VARCHAR)")
    return f"left(sha256(concat({', '.join(cells)})), 24)"


def _json_type(kind: str) -> str:
    if kind.endswith("]"):
        return _json_type(kind[: kind.rindex("[")]) + "[]"
    if kind.startswith(("STRUCT", "MAP", "UNION", "JSON")):
        return "JSON"
    if kind.startswith(("DOUBLE", "FLOAT", "DECIMAL")):
        return "DOUBLE"
    if kind.endswith(("INT", "INTEGER")):
        return "BIGINT"
    return kind if kind == "BOOLEAN" else UNKNOWN if kind.strip('"') == UNKNOWN else "VARCHAR"
