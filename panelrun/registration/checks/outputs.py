"""A run's results, reports and tables are those that its records give."""

import filecmp
import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from panelrun.analysis.differences import PROSE, first_difference, is_same_figure
from panelrun.analysis.results import Results, decode_results, encode_results
from panelrun.analysis.tables.saved import open_saved
from panelrun.analysis.tables.sql import quote
from panelrun.errors import DamagedRunError
from panelrun.report.content import render_html, render_markdown
from panelrun.storage.run import MARKDOWN_FILE, REPORT_FILE, RESULTS_FILE, TABLES
from panelrun.storage.store import Store, read_if_present

_ROWS_AT_ONCE = 2048


def check_results(store: Store, found: Results, *, same_wording: bool) -> None:
    content = _read(store, RESULTS_FILE)
    try:
        stored, results = msgspec.json.decode(content), decode_results(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedRunError(f"{RESULTS_FILE}: {error}") from None
    recomputed = msgspec.json.decode(encode_results(found))
    if not same_wording:
        recomputed["study"]["stages"] = stored["study"]["stages"]
    if how := first_difference(stored, recomputed, wording=() if same_wording else PROSE):
        raise DamagedRunError(f"{RESULTS_FILE}: {how}")
    for name, render in ((MARKDOWN_FILE, render_markdown), (REPORT_FILE, render_html)) if same_wording else ():
        lines = zip_longest(_read(store, name).split(b"\n"), render(results).encode().split(b"\n"))
        if number := next((number for number, (old, new) in enumerate(lines, 1) if old != new), None):
            raise DamagedRunError(f"{name}: line {number} is not what {RESULTS_FILE} gives")


def check_tables(store: Store, recomputed: Path, scratch: Path, prefix: str = "") -> int:
    tables = {f"{prefix}{TABLES}/{table.name}": table for table in sorted(recomputed.glob("*.parquet"))}
    for name in sorted(tables.keys() ^ store.sizes(prefix + TABLES).keys()):
        raise DamagedRunError(f"{name}: {'this table is missing' if name in tables else 'the study has no such table'}")
    for name, table in tables.items():
        stored = store.download(name, scratch)
        # Another DuckDB may write the same rows as other bytes.
        if not filecmp.cmp(stored, table, shallow=False) and (how := _first_other_cell(stored, table)):
            raise DamagedRunError(f"{name}: {how}")
    return len(tables)


def _read(store: Store, name: str) -> bytes:
    if (content := read_if_present(store, name)) is None:
        raise DamagedRunError(f"{name}: this file is missing; `panelrun analyze` writes it again")
    return content


def _first_other_cell(stored: Path, recomputed: Path) -> str | None:
    import duckdb

    with open_saved(stored, threads=1) as old, open_saved(recomputed, threads=1) as new:
        columns = old.sql("FROM saved").columns
        if odd := sorted(set(columns) ^ set(new.sql("FROM saved").columns)):
            return f"the column {odd[0]} is {'not one of the table' if odd[0] in columns else 'missing'}"

        def rows(connection: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
            connection.execute(f"SELECT {', '.join(map(quote, columns))} FROM saved")
            while block := connection.fetchmany(_ROWS_AT_ONCE):
                yield from block

        try:
            for number, (before, after) in enumerate(zip_longest(rows(old), rows(new)), 1):
                if before is None or after is None:
                    return f"row {number:,} is {'missing' if before is None else 'one too many'}"
                for column, was, now in zip(columns, before, after, strict=True) if before != after else ():
                    if not _is_same_cell(was, now):
                        return f"row {number:,}, column {column} is {was!r:.200}, but recomputed it is {now!r:.200}"
        except duckdb.Error:
            return "this file cannot be read"
    return None


def _is_same_cell(stored: object, found: object) -> bool:
    if isinstance(stored, float) and isinstance(found, float) and math.isfinite(stored) and math.isfinite(found):
        return is_same_figure(stored, found, "")
    return stored == found or repr(stored) == repr(found)  # NaN is not equal to itself
