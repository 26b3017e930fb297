"""Parquet."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import duckdb

from panelrun.errors import InputError
from panelrun.study.media import media_type_of
from panelrun.study.readers.embedded import Embedded
from panelrun.study.readers.packed import BLOCK_ROWS, Packer
from panelrun.study.readers.records import json_value, read_records

# A plain cast would drop the quotes inside a list, and escape the accents of text that is stored as bytes.
_NESTED = ("list", "array", "struct", "map")
_AS_TEXT = {**dict.fromkeys(_NESTED, "to_json(#{0})::VARCHAR"), "blob": "coalesce(try(decode(#{0})), #{0}::VARCHAR)"}
_HUGGING_FACE = ("STRUCT(bytes BLOB, path VARCHAR)", "STRUCT(path VARCHAR, bytes BLOB)")
_SETTINGS: dict[str, Any] = {"threads": 1, "enable_external_file_cache": False}  # or it holds the file once more


def read_parquet(data: bytes, packer: Packer, *, find_attachments: bool) -> None:
    # DuckDB reads Parquet only from a path, and a study's files are bytes.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_SETTINGS) as database:
        path = Path(folder, "table.parquet")
        path.write_bytes(data)
        try:
            database.execute("SET TimeZone = 'UTC'")
            read_records(
                enumerate(_records(database, str(path), packer.embedded if find_attachments else None), 1), packer
            )
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(path), packer.name)
            raise InputError(f"{packer.name} cannot be read as Parquet ({cause})") from None


def _records(
    database: duckdb.DuckDBPyConnection, path: str, embedded: Embedded | None
) -> Iterator[tuple[tuple[str, Any], ...]]:
    columns = database.execute("FROM read_parquet(?) LIMIT 0", [path]).description
    names, kinds = [column[0] for column in columns], [column[1].id for column in columns]
    selected = [_AS_TEXT.get(kind, "#{0}::VARCHAR").format(at) for at, kind in enumerate(kinds, 1)]
    readers: dict[int, Callable[[Any], Any]] = {at: json_value for at, kind in enumerate(kinds) if kind in _NESTED}
    rows_at_once = BLOCK_ROWS
    for at, column in enumerate(columns):
        if embedded and _holds_files(database, path, f"#{at + 1}", str(column[1])):
            selected[at], readers[at], rows_at_once = f"#{at + 1}", embedded.cell, 1
    database.execute(f"SELECT {', '.join(selected)} FROM read_parquet(?)", [path])
    while rows := database.fetchmany(rows_at_once):
        for row in rows:
            if readers:
                row = tuple(readers[at](v) if at in readers and v is not None else v for at, v in enumerate(row))
            yield tuple(zip(names, row, strict=True))


def _holds_files(database: duckdb.DuckDBPyConnection, path: str, column: str, kind: str) -> bool:
    """Plain bytes may as well be text, so those go by the first that is there."""
    if kind.replace('"', "").removesuffix("[]") in _HUGGING_FACE:
        return True
    if kind not in ("BLOB", "BLOB[]"):
        return False
    value = column if kind == "BLOB" else f"unnest({column})"
    sql = f"SELECT value[:16] FROM (SELECT {value} AS value FROM read_parquet(?)) WHERE octet_length(value) > 0 LIMIT 1"
    return any(media_type_of(start) for (start,) in database.execute(sql, [path]).fetchall())
