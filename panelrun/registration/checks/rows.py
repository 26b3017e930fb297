"""Two analyses of one estimate, row by row."""

from collections import Counter

from panelrun.analysis.results import EstimateFinding, FlatRow
from panelrun.analysis.tables.values import label_key
from panelrun.registration.checks.figures import PROSE, is_same_figure

RowPair = tuple[FlatRow | None, FlatRow | None]
_NO_FIGURES = {*PROSE, "clusters", "undefined_draws", "levels"}  # they only say how the figures were made


def rows_by_label(estimate: EstimateFinding) -> dict[tuple[object, ...], FlatRow]:
    """By `by` values and term. An estimator of the study's own may repeat those, so repeats are numbered."""
    rows: dict[tuple[object, ...], FlatRow] = {}
    seen: Counter[tuple[object, ...]] = Counter()
    for row in estimate.rows:
        label = tuple(label_key(row.get(column)) for column in (*estimate.by, "term"))
        seen[label] += 1
        rows[*label, seen[label]] = row
    return rows


def changed_rows(new: EstimateFinding, old: EstimateFinding) -> list[RowPair]:
    """Each row that differs, beside the one that it was. None stands for a row that one side lacks."""
    now, then = rows_by_label(new), rows_by_label(old)
    if now.keys().isdisjoint(then) and not any(map(has_figure, new.rows)):  # its one row only says why it has none
        return [(None, was) for was in old.rows if has_figure(was)]
    pairs = ((now.get(label), then.get(label)) for label in now | then)
    return [(row, was) for row, was in pairs if row is None or was is None or changed_columns(row, was)]


def has_figure(row: FlatRow) -> bool:
    return any(row[column] is not None for column in ("estimate", "statistic", "p"))


def changed_columns(row: FlatRow, was: FlatRow) -> set[str]:
    return {name for name in row.keys() & was.keys() - _NO_FIGURES if not _is_same(row[name], was[name], name)}


def _is_same(value: object, was: object, name: str) -> bool:
    return is_same_figure(was, value, name) if isinstance(value, float) and isinstance(was, float) else value == was
