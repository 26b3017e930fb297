"""Pairing one estimate's rows across two runs: for each of its groups, a row for each model and a pooled one."""

from collections import defaultdict
from collections.abc import Iterable

from panelrun.analysis.tables.values import label_key
from panelrun.comparison.figures import Figures, Found
from panelrun.comparison.results import ComparedEstimate, ComparedRow, Figure, Panel

Group = tuple[str | None, ...]  # a row's `by` values, less the model


class _UnpairableError(Exception):
    pass


def paired_estimate(before: Figures, after: Figures, name: str, panels: dict[str, Panel]) -> ComparedEstimate | str:
    """Or else why it cannot be compared. `panels` has the stages that it reads."""
    try:
        groups = _groups(before, after, name, panels)
    except _UnpairableError as error:
        return str(error)
    rows = []
    for group in groups.values():
        terms = {term: at for at, term in enumerate(dict.fromkeys(row.term for row in group))}
        rows += sorted(group, key=lambda row: (terms[row.term], row.model is None, row.model or ""))
    return ComparedEstimate(before.whole.estimates[name].label, list(panels), rows)


def _groups(before: Figures, after: Figures, name: str, panels: dict[str, Panel]) -> dict[Group, list[ComparedRow]]:
    shared = sorted({model for panel in panels.values() for model in panel.pooled})

    def pooled(without: frozenset[str]) -> list[ComparedRow]:
        models = [model for model in shared if model not in without]
        rows = _paired(*(side.pooled_rows(name, models, without) for side in (before, after)))
        for row in rows:
            row.pooled, row.left_out = models, sorted(without)
        return rows

    groups: dict[Group, list[ComparedRow]] = {_group(row): [] for row in pooled(frozenset())}
    for row in _paired(before.model_rows(name, list(panels)), after.model_rows(name, list(panels))):
        if _has_value(row.old) or _has_value(row.new):  # one model alone has no agreement, say
            groups.setdefault(_group(row), []).append(row)

    # A model that was excluded, or never usable, in one run would move a pooled figure merely by dropping out.
    with_rows = {row.model for rows in groups.values() for row in rows}
    unusable = {model for model in shared if model not in with_rows and _is_usable_once(model, panels.values())}
    pools: defaultdict[frozenset[str], set[Group]] = defaultdict(set)
    for group, rows in groups.items():
        early = {row.model for row in rows if _has_value(row.old)}
        late = {row.model for row in rows if _has_value(row.new)}
        pools[frozenset(model for model in shared if model in unusable or model in early ^ late)].add(group)
    for without, wanted in pools.items():
        for row in pooled(without):
            if _group(row) in wanted:
                groups[_group(row)].append(row)
    return groups


def _paired(old: Iterable[Found], new: Iterable[Found]) -> list[ComparedRow]:
    paired: dict[tuple[str | None, Group, str], ComparedRow] = {}
    for side, found in (("old", old), ("new", new)):
        for blank, figure in found:
            row = paired.setdefault((blank.model, _group(blank), blank.term), blank)
            if getattr(row, side):
                raise _UnpairableError(f"two of its rows have the term {row.term!r}, so they cannot be paired")
            setattr(row, side, figure)
    return list(paired.values())


def _group(row: ComparedRow) -> Group:
    return tuple(map(label_key, row.by.values()))


def _has_value(figure: Figure | None) -> bool:
    return figure is not None and figure.value is not None


def _is_usable_once(model: str, panels: Iterable[Panel]) -> bool:
    return any(bool(each.old[model].usable) != bool(each.new[model].usable) for each in panels if model in each.pooled)
