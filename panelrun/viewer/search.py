"""Finding calls in a stage's table. A user's words reach SQL only as parameters, or as a column that exists."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from panelrun.analysis.tables.saved import open_saved
from panelrun.analysis.tables.sql import quote
from panelrun.errors import InputError, suggest
from panelrun.readings import STATUSES

PAGE_ROWS = 50
EXCERPT_CHARACTERS, BEFORE_MATCH = 280, 60
MOST_THREADS = 4

Row = dict[str, Any]


@dataclass(frozen=True)
class Query:
    words: str = ""
    values: dict[str, str] = field(default_factory=dict)  # by column
    page: int = 1


class StageSearch:
    def __init__(self, parquet: Path) -> None:
        self._connection = open_saved(parquet, threads=min(os.cpu_count() or 1, MOST_THREADS))
        self.columns = self._connection.sql("FROM saved").columns
        self.models = [row["model"] for row in self._rows("SELECT DISTINCT model FROM saved ORDER BY model", {})]

    def close(self) -> None:
        self._connection.close()

    def count(self, query: Query) -> dict[str, int]:
        """By status."""
        where, parameters = self._where(query)
        rows = self._rows(f"SELECT status, count(*) AS calls FROM saved WHERE {where} GROUP BY status", parameters)
        counts = {row["status"]: row["calls"] for row in rows}
        return {status: counts[status] for status in STATUSES if status in counts}

    def page(self, query: Query, columns: list[str]) -> list[Row]:
        """Those columns as text, and as `text` the part of the reply around the words."""
        where, parameters = self._where(query)
        start = f"greatest(strpos(lower(text), lower($words)) - {BEFORE_MATCH}, 1)" if query.words else "1"
        excerpt = (
            f"if({start} > 1, '…', '') || substr(text, {start}, {EXCERPT_CHARACTERS}) "
            f"|| if(length(text) >= {start} + {EXCERPT_CHARACTERS}, '…', '')"
        )
        return self._rows(
            f"SELECT {_as_text(columns)}, {excerpt} AS text FROM "
            f"(FROM saved WHERE {where} LIMIT {PAGE_ROWS} OFFSET $skipped)",
            parameters | {"skipped": (query.page - 1) * PAGE_ROWS},
        )

    def row(self, trial: int) -> Row | None:
        """Every column as text, spelt as a filter on it must be."""
        rows = self._rows(f"SELECT {_as_text(self.columns)} FROM (FROM saved WHERE trial = $trial)", {"trial": trial})
        return rows[0] if rows else None

    def _where(self, query: Query) -> tuple[str, dict[str, Any]]:
        conditions, parameters = ["true"], {}
        for number, (column, value) in enumerate(query.values.items()):
            if column not in self.columns:
                raise InputError(f"this stage has no column {column!r}; {suggest(column, self.columns)}")
            conditions.append(f"{quote(column)}::VARCHAR = $value{number}")
            parameters[f"value{number}"] = value
        if query.words:
            conditions.append("(contains(lower(text), lower($words)) OR length($words) >= 8 AND call_id ^@ $words)")
            parameters["words"] = query.words
        return " AND ".join(conditions), parameters

    def _rows(self, sql: str, parameters: dict[str, Any]) -> list[Row]:
        with self._connection.cursor() as cursor:  # each request has a thread, and a connection serves one
            rows = cursor.execute(sql, parameters).fetchall()
            names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in rows]


def _as_text(columns: list[str]) -> str:
    return ", ".join(f"{quote(column)}::VARCHAR AS {quote(column)}" for column in columns)
