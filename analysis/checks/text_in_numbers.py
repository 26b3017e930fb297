"""A word among a file's numbers makes their column text. If an estimate would meet it, say so before any call."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from panelrun.analysis.design.made_up import load_made_up
from panelrun.analysis.design.resolve import OWN_CODE, selection_of
from panelrun.analysis.design.study_design import StudyDesign
from panelrun.analysis.estimators.base import Columns
from panelrun.analysis.estimators.columns import NotANumberError, is_numeric_text, take
from panelrun.analysis.estimators.compute import columns_needed, estimate_all
from panelrun.analysis.tables.catalog import Catalog
from panelrun.analysis.tables.selection import fetch
from panelrun.errors import InputError
from panelrun.study.base import FileSource
from panelrun.study.estimate_base import Estimate
from panelrun.study.model import Study
from panelrun.study.sql_values import is_text
from panelrun.study.table import Table

_Suspect = tuple[Table, str]  # a file and one of its columns
_CELLS_JUDGED, _ROWS_TRIED = 1000, 20


def refuse_stray_words(catalog: Catalog, design: StudyDesign) -> None:
    """The study's own SQL and estimators decide, on made-up replies, so a word that they drop is let be."""
    study = catalog.study
    estimates = {name: each.spec for name, each in design.estimates.items() if _can_be_tried(study, each.spec)}
    if not estimates or not (suspects := list(_suspects(study, estimates.values()))):
        return
    load_made_up(catalog, None)
    for name, spec in estimates.items():
        try:
            words = _words_met(study, name, spec, fetch(catalog, selection_of(name, spec), columns_needed(spec)))
        except InputError as error:  # anything but a failed cast may be the made-up replies' doing
            words = set(re.findall(r"Could not convert string ['\"](.*?)['\"] to", str(error)))
        for table, column in suspects:
            if not words.isdisjoint(map(str.strip, table.columns[column])):
                raise study.fail(("estimates", name), _describe(table, column, words))


def explain_text_columns(study: Study, error: InputError) -> InputError:
    """SQL that will not compute with text names only the type. This adds the cell that made a column text."""
    if "VARCHAR" in str(error) or "Could not convert string" in str(error):
        for table, column in _suspects(study, study.spec.estimates.values()):
            return InputError(f"{error}\n{_describe(table, column, set())}")
    return error


def _can_be_tried(study: Study, spec: Estimate) -> bool:
    """The study's own code may take words, and a gate on a table may be there to exclude them."""
    gates = (study.spec.gates[name] for name in spec.gates)
    has_filter = any(gate.otherwise == "exclude" and not gate.is_floor for gate in gates)
    return not (has_filter or isinstance(spec, OWN_CODE))


def _describe(table: Table, column: str, met: set[str]) -> str:
    """A word, and not an `NA` or `1,5` that would have been read well without it."""
    words = [(row, cell.strip()) for row, cell in enumerate(table.columns[column]) if is_text(cell)]
    row, word = next((each for each in words if each[1] in met), words[0])
    return (
        f"{table.place(row)}: {word[:80]!r} in column {column!r} is not a number, so the column is text; "
        "write a number, or leave the cell empty"
    )


def _suspects(study: Study, estimates: Iterable[Estimate]) -> Iterator[_Suspect]:
    """Text columns that are mostly numbers, and that an estimate or some SQL names."""
    sources = study.spec.tables.values()
    files = [study.read_table(source) for source in sources if isinstance(source, FileSource)]
    files += [stage.bank for stage in study.stages.values() if not stage.source]
    queries = [source for source in sources if isinstance(source, str)]
    queries += [score.sql for stage in study.spec.stages.values() for score in stage.scores.values()]
    named = " ".join([*queries, *(column for spec in estimates for column in columns_needed(spec) or ())]).lower()
    for table in files:
        for column, kind in table.sql_types().items():
            is_named = column not in ("id", "item_id") and re.search(rf"(?<!\w){re.escape(column)}(?!\w)", named)
            if kind == "VARCHAR" and is_named and _mostly_numbers(table.columns[column]):
                yield table, column


def _mostly_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells[:: 1 + len(cells) // _CELLS_JUDGED] if cell.strip()]
    return 2 * sum(map(is_text, filled)) <= len(filled) and any(map(is_text, set(cells)))


def _words_met(study: Study, name: str, spec: Estimate, columns: Columns) -> set[str]:
    """Only the estimator knows which columns it takes as numbers, so it is tried on a few rows with words in them."""
    words: dict[str, dict[str, int]] = {}
    for column, values in columns.items():
        rows = {value: row for row, value in enumerate(values.tolist()) if isinstance(value, str)}
        words[column] = {value.strip(): row for value, row in rows.items() if not is_numeric_text(value)}
    tried = {row for each in words.values() for row in list(each.values())[:_ROWS_TRIED]}
    if tried:
        few = take(columns, np.array(sorted(tried.union(range(min(_ROWS_TRIED, max(tried)))))))
        try:
            estimate_all({name: spec}, lambda *_: few, seed=0, hook=study.hook)
        except InputError as error:
            if isinstance(error.__cause__, NotANumberError):
                return set(words[error.__cause__.column])
    return set()
