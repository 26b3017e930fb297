"""Labels in a file that would silently give a wrong figure: merged ids, an undeclared `NA`, a misspelt option."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import duckdb

from panelrun.analysis.catalog import Catalog
from panelrun.analysis.estimators.mixed.formula import parse_formula
from panelrun.analysis.estimators.registry import columns_needed
from panelrun.analysis.files import ROW, SPELLING, stored_rows, stored_spelling
from panelrun.analysis.hook_source import read_hook
from panelrun.analysis.misspellings import score_sql
from panelrun.analysis.origins import Origin, Origins, Tracer, compared
from panelrun.analysis.sql import Node, SqlError, all_of, columns_in, literal, quote, walk
from panelrun.errors import InputError
from panelrun.study import estimate_schema as schema
from panelrun.study.base import KeyPath
from panelrun.study.sql_values import ALWAYS_TEXT, MAYBE_MISSING
from panelrun.study.table import Table

_SHOWN = 6  # options in a message


def label_problems(catalog: Catalog) -> Iterator[tuple[KeyPath, str]]:
    """For each estimate that would be wrong, then each gate, score and table. No reply is read."""
    checks = _Checks(catalog)
    for path, origins in _uses(catalog):
        # No figure rests on a table as such, so there only a comparison that cannot be meant is refused.
        found = checks.mismatches(origins) if path[0] == "tables" else checks.problems(origins)
        if problem := next(found, None):
            yield path, problem


def refuse_label_problems(catalog: Catalog) -> None:
    for path, problem in label_problems(catalog):
        raise catalog.study.fail(path, problem)


def _uses(catalog: Catalog) -> Iterator[tuple[KeyPath, Origins]]:
    spec, tracer = catalog.study.spec, Tracer(catalog)
    paths: list[tuple[str, ...]] = [("estimates", name) for name in spec.estimates]
    paths += [("gates", name) for name in spec.gates]
    paths += [("stages", name, "scores", score) for name, stage in spec.stages.items() for score in score_sql(stage)]
    paths += [("tables", name) for name, table in spec.tables.items() if isinstance(table, str)]
    for path in paths:
        try:
            if path[0] == "estimates":
                yield path, _read_by(catalog, tracer, spec.estimates[path[1]])
            elif path[0] == "stages":
                yield path, tracer.table(path[1]).column(path[3])
            else:
                table = tracer.table(path[1])
                yield path, [*table.rows, *(origin for column in table.columns.values() for origin in column)]
        except (InputError, SqlError):  # it cannot be computed at all, and says so itself
            continue


def _read_by(catalog: Catalog, tracer: Tracer, estimate: schema.Estimate) -> Origins:
    origins = [origin for gate in estimate.gates for origin in tracer.table(gate).rows]
    if isinstance(estimate, schema.Difference):
        sides = (catalog.study.spec.estimates[name] for name in schema.depends_on(estimate))
        return origins + [origin for side in sides for origin in _read_by(catalog, tracer, side)]
    table = tracer.where(tracer.table(estimate.table), estimate.where, estimate.table)

    def read(columns: Sequence[str]) -> Origins:
        return [origin for column in columns for origin in table.column(column)]

    keys = _keys(estimate)
    origins += [*table.rows, *(origin for key in keys for origin in [*read(key), *tracer.as_key(read(key))])]
    needed = columns_needed(estimate)
    if isinstance(estimate, schema.PythonEstimate):
        texts = read_hook(catalog.study, estimate.python).texts
        named = needed or [column for column in table.columns if column in map(str.lower, texts)]
        return origins + [replace(origin, unread=origin.unread | texts) for origin in read(named)]
    if isinstance(estimate, schema.AgreementEstimate):  # these compare each coder's label with the others'
        values = read([estimate.value, *([estimate.reference] if isinstance(estimate, schema.Concordance) else [])])
        origins += compared(values, [each for each in values if not (each.scan and each.scan.file)])
    return origins + read(needed or list(table.columns))


def _keys(estimate: schema.TableEstimate) -> list[Sequence[str]]:
    """Each set of columns whose values together name a group."""
    keys: list[Sequence[str]] = [estimate.by, *([column] for column in estimate.clusters)]
    for option in ("pair", "unit", "coder", "group", "attribute", "equal_over"):
        named = getattr(estimate, option, None) or ()
        keys.append([named] if isinstance(named, str) else named)
    if isinstance(estimate, schema.Contrast):
        keys.append(list(estimate.cells[0].when))
    if isinstance(estimate, schema.MixedModel):
        formula = parse_formula(estimate.formula)
        keys += [*formula.groupings, *([each.column] for each in formula.predictors if each.transform == "factor")]
    return keys


class _Checks:
    """Each is a query over the loaded file, so a million items cost one pass over a column or two."""

    def __init__(self, catalog: Catalog) -> None:
        self._database = catalog.database

    def problems(self, origins: Origins) -> Iterator[str]:
        yield from self._undeclared_missing(origins)
        yield from self._merged(origins)
        yield from self.mismatches(origins)

    def mismatches(self, origins: Origins) -> Iterator[str]:
        for origin, file, stored in _in_files(origins):
            options = [
                f"SELECT {self._sql(other.tree)} AS option FROM {other.scan.rows} WHERE {self._kept(other)}"
                for other in origin.against
                if other.scan and not other.scan.file
            ]
            if not options or not (columns := sorted(columns_in(origin.tree))):
                continue
            allowed = f"({' UNION ALL '.join(options)})"
            values = self._try(
                f"SELECT value, first, bool_or(try(option = value)) FROM (SELECT {self._sql(origin.tree)} AS value, "
                f"min({ROW}) AS first FROM {stored_rows(stored, file)} WHERE {self._kept(origin)} GROUP BY 1), "
                f"{allowed} WHERE value IS NOT NULL AND option IS NOT NULL GROUP BY ALL ORDER BY first"
            )
            listed = [option for (option,) in self._try(f"FROM {allowed} WHERE option IS NOT NULL") or ()]
            meant = {_folded(option): option for option in listed if isinstance(option, str)}
            for value, row, holds in values or ():
                if not holds and isinstance(value, str) and (option := meant.get(_folded(value))):
                    yield (
                        f"{_cell(file, row, columns[0], value)} never equals the option {option!r}; spell them alike "
                        f"in the file, or in SQL, as in `upper(trim({columns[0]})) = upper(choice)`"
                    )
            is_certain = len(options) == len(origin.against)
            if values and is_certain and not any(holds for *_, holds in values):
                value, row, _ = values[0]
                yield (
                    f"{_cell(file, row, columns[0], value)} is none of the options that it is compared with "
                    f"({', '.join(map(str, listed[:_SHOWN]))}), and nor is any other value there; write the options "
                    f"in the file, or turn its values into them in SQL, as in `CASE {columns[0]} WHEN … THEN … END`"
                )

    def _undeclared_missing(self, origins: Origins) -> Iterator[str]:
        for origin, file, stored in _in_files(each for each in origins if not each.key):
            for column in sorted(columns_in({"parts": [origin.tree, *origin.filters]})):
                if column in (*ALWAYS_TEXT, *file.declared.missing) or file.sql_types()[column] != "VARCHAR":
                    continue
                cells = ", ".join(map(literal, sorted(MAYBE_MISSING)))
                present = self._database.remembered_rows(
                    f"SELECT trim({quote(column)}), min({ROW}) FROM {stored_rows(stored, file)} "
                    f"WHERE trim({quote(column)}) IN ({cells}) GROUP BY 1 ORDER BY 2"
                )
                for cell, first in present:
                    if cell in origin.unread or any(_names(other, file, column, cell) for other in origins):
                        continue  # the study's own SQL or code says what it means
                    changed = self._changed_by_null(origin, stored_rows(stored, file), column, cell)
                    if changed != []:
                        yield _say_what_it_means(file, changed[0][0] if changed else first, column, present)

    def _changed_by_null(self, origin: Origin, rows: str, column: str, cell: str) -> list[tuple[Any, ...]] | None:
        """The first row in which it matters whether this cell is missing."""
        rows = f"FROM {rows} WHERE trim({quote(column)}) = {literal(cell)}"
        outcome = f"SELECT {ROW}, CASE WHEN {self._kept(origin)} THEN {self._sql(origin.tree)} END FROM"
        nulled = f"SELECT * REPLACE (NULL::VARCHAR AS {quote(column)}) {rows}"
        return self._try(f"{outcome} ({rows}) EXCEPT {outcome} ({nulled}) ORDER BY 1 LIMIT 1")

    def _merged(self, origins: Origins) -> Iterator[str]:
        for origin, file, stored in _in_files(each for each in origins if each.key):
            for column in sorted(origin.labels):
                if not (spelling := stored_spelling(self._database, stored, file, column)):
                    continue
                kind, key = file.sql_types()[column], [self._sql(part) for part in origin.key]
                rows = f"{stored_rows(stored, file, spelling=spelling)} WHERE {self._kept(origin)}"
                if kind in ("BIGINT", "DOUBLE") and column not in file.declared.types:
                    if not file.declared.force_numbers and (pair := self._spelt_twice(rows, quote(column), key)):
                        option = json.dumps(column, ensure_ascii=False) if re.search(r"\W", column) else column
                        yield (
                            f"{_two_cells(file, column, pair)} are read as one number, so their groups would merge; "
                            f"if they differ, {_declare(file, f'types: {{{option}: text}}')}, and if they are the "
                            f"same, spell them alike or write `types: {{{option}: number}}`"
                        )
                elif kind == "VARCHAR" and (numeric := _joined_to_numbers(origin)):
                    number = f"try_cast({quote(column)} AS DOUBLE)"
                    if pair := self._spelt_twice(rows, number, []):
                        yield (
                            f"{_two_cells(file, column, pair)} are joined to the numbers in {numeric[1]!r} of "
                            f"{numeric[0].name}, and would match the same one; for that file, "
                            f"{_declare(numeric[0], f'types: {{{numeric[1]}: text}}')}"
                        )

    def _spelt_twice(self, rows: str, number: str, key: Sequence[str]) -> list[int]:
        """Two rows that give one number, and one key, in two spellings."""
        spelling = f"trim({SPELLING})"
        found = self._try(
            f"SELECT list_sort([arg_min({ROW}, ({spelling}, {ROW})), arg_max({ROW}, ({spelling}, -{ROW}))]) "
            f"FROM {rows} AND {number} IS NOT NULL GROUP BY {', '.join([number, *key])} "
            f"HAVING min({spelling}) <> max({spelling}) ORDER BY 1 LIMIT 1"
        )
        return found[0][0] if found else []

    def _sql(self, tree: Node) -> str:
        return f"({self._database.syntax.write(tree)})"

    def _kept(self, origin: Origin) -> str:
        return all_of(map(self._sql, origin.filters))

    def _try(self, sql: str) -> list[tuple[Any, ...]] | None:
        """None if the study's expression fails, as a cast may on rows that a join would have dropped."""
        try:
            return self._database.remembered_rows(sql)
        except duckdb.Error:
            return None


def _in_files(origins: Iterable[Origin]) -> Iterator[tuple[Origin, Table, str]]:
    return ((each, each.scan.file, each.scan.rows) for each in origins if each.scan and each.scan.file)


def _joined_to_numbers(origin: Origin) -> tuple[Table, str] | None:
    """SQL reads text as a number to compare it with one."""
    for other, file, _ in _in_files(origin.against):
        for column in other.tree.get("column_names", ()):
            if file.sql_types()[column] in ("BIGINT", "DOUBLE") and column not in file.declared.types:
                return None if file.declared.force_numbers else (file, column)
    return None


def _names(origin: Origin, file: Table, column: str, cell: str) -> bool:
    """Whether some expression of this column alone has the cell's text in it."""
    nodes = walk([origin.tree, *origin.filters]) if origin.scan and origin.scan.file is file else ()
    return any(
        columns_in(node) == {column} and any(part.get("text") == cell for part in walk(node))
        for node in nodes
        if "class" in node
    )


def _folded(text: str) -> str:
    """Without letter case, accents, spaces, the marks that join words, and punctuation around it."""
    letters = unicodedata.normalize("NFKD", text).casefold()
    letters = re.sub(r"[\u0300-\u036f\u200b-\u200d\ufeff]|(?<=[^\W\d])[-_](?=[^\W\d])|\s", "", letters)
    return letters.lstrip("([\"'“‘*").rstrip(")]\"'”’*.:!。") or text


def _cell(file: Table, row: int, column: str, value: Any) -> str:
    written = file.columns[column][row]
    becomes = (
        f", which SQL makes {value[:80]!r}," if isinstance(value, str) and value.strip() != written.strip() else ""
    )
    return f"{file.place(row)}: {written[:80]!r} in column {column!r}{becomes}"


def _two_cells(file: Table, column: str, rows: Sequence[int]) -> str:
    first, second = (file.columns[column][row] for row in rows)
    return (
        f"{file.place(rows[0])}: {first!r} in column {column!r} and {second!r} in {file.unit} {file.positions[rows[1]]}"
    )


def _declare(file: Table, option: str) -> str:
    return f"{'move the items to a file and ' * file.is_inline}write `{option}` beside `file:`"


def _say_what_it_means(file: Table, row: int, column: str, present: Sequence[tuple[Any, ...]]) -> str:
    cells = ", ".join(cell if cell.isalpha() else f"'{cell}'" for cell, _ in present)
    return (
        f"{_cell(file, row, column, None)} would count as a label of its own; if it means that there is no value, "
        f"{_declare(file, f'missing: [{cells}]')}, and if it is a label, `missing: []`"
    )
