"""Text that a study's SQL compares with a column, such as `status = 'OK'`, checked against what the column can hold."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from panelrun.analysis.checks.levels import levels_of, levels_read
from panelrun.analysis.tables.catalog import Catalog
from panelrun.analysis.tables.sql import Node, Query, walk
from panelrun.readings import STATUSES
from panelrun.study.base import KeyPath
from panelrun.study.estimate_base import TableEstimate

_EQUALITIES = frozenset(
    f"COMPARE_{kind}" for kind in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")
)
MOST_LEVELS = 1000  # past these, only letter case and spaces are looked for


def refuse_misspellings(catalog: Catalog) -> None:
    """Such a comparison never holds, so it would silently empty a table or score every reply as wrong."""
    for path, sql, table in _pieces(catalog):
        for column, texts in _compared(sql.tree):
            if table is None:
                known = levels_read(catalog, sql, column)
            else:
                known = None if sql.tables else levels_of(catalog, table, column)
            if known and (problem := _misspelling(column, texts, known)):
                raise catalog.study.fail(path, problem)


def _misspelling(column: str, texts: list[str], known: set[str]) -> str | None:
    for text in texts:
        if text in known:
            continue
        if column == "status" and known == set(STATUSES):
            return f"status is never {text!r}; choose from {', '.join(STATUSES)}"
        if (meant := _meant(text, known)) and meant not in texts:
            return f"{column} is never {text!r}; did you mean {meant!r}?"
    return None


def _pieces(catalog: Catalog) -> Iterator[tuple[KeyPath, Query, str | None]]:
    """Each with the table whose rows it is a condition on, if it is no query."""
    spec, syntax = catalog.study.spec, catalog.database.syntax
    for name, table in spec.tables.items():
        if isinstance(table, str):
            yield ("tables", name), syntax.query(table), None
    for name, stage in spec.stages.items():
        if stage.where:
            yield ("stages", name, "where"), syntax.expression(stage.where), name
        for key, score in stage.scores.items():
            for text in score.sql, score.unusable:
                if isinstance(text, str):
                    yield ("stages", name, "scores", key), syntax.expression(text), name
    for name, gate in spec.gates.items():
        for key, sql in ("where", gate.where), ("require", gate.require):
            if sql:
                yield ("gates", name, key), syntax.expression(sql), gate.source
    for name, estimate in spec.estimates.items():
        if isinstance(estimate, TableEstimate) and estimate.where:
            yield ("estimates", name, "where"), syntax.expression(estimate.where), estimate.table


def _compared(tree: Node) -> Iterator[tuple[str, list[str]]]:
    """A column, and the texts that one comparison sets against it."""
    for node in walk(tree):
        if node.get("type") in _EQUALITIES:
            sides = node.get("children") or [node["left"], node["right"]]
            columns = [side["column_names"][-1].lower() for side in sides if side["class"] == "COLUMN_REF"]
            texts = [side["literal"]["text"] for side in sides if side.get("literal", {}).get("kind") == "STRING"]
            if texts and len(columns) == 1:
                yield columns[0], texts


def _meant(text: str, known: set[str]) -> str | None:
    """A level that is merely absent is let be, as when SQL names a model that an amendment has dropped."""
    plain, digits = text.strip().casefold(), re.findall(r"\d+", text)
    if plain in ("true", "false") or plain[:1].isdigit():  # SQL casts a truth, number or date, however it is spelt
        return None
    spellings = {level.strip().casefold(): level for level in sorted(known) if re.findall(r"\d+", level) == digits}
    if plain in spellings or len(spellings) > MOST_LEVELS:
        return spellings.get(plain)
    alike = [each for each in spellings if each[:2] == plain[:2]]  # a prefix makes another word, as in `atypical`
    return next(map(spellings.get, get_close_matches(plain, alike, n=1, cutoff=0.9)), None)
