"""The way in: from a study's estimates and their tables to tidy rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from panelrun.analysis.estimators import agreement, contrasts, means, outside, rank_tests
from panelrun.analysis.estimators.base import Columns, Row
from panelrun.analysis.estimators.codings import check_level
from panelrun.analysis.estimators.columns import split
from panelrun.analysis.estimators.corrections import adjust, mark_unadjusted
from panelrun.analysis.estimators.differences import ByGroup, difference
from panelrun.analysis.estimators.intervals import infer
from panelrun.analysis.estimators.scales import ValueScale
from panelrun.analysis.estimators.statistic import Statistic
from panelrun.errors import InputError, suggest
from panelrun.study import estimate_schema as schema
from panelrun.study.estimate_schema import Estimate, depends_on

__all__ = ["columns_needed", "depends_on", "estimate_all"]

_MEANS: dict[str, Callable[[Any, Columns, ValueScale], list[Statistic]]] = {
    "mean": means.mean,
    "proportion": means.proportion,
    "contrast": contrasts.contrast,
    "paired_difference": contrasts.paired_difference,
}
_AGREEMENTS: dict[str, Callable[[Any, Columns], list[Statistic]]] = {
    "krippendorff_alpha": agreement.krippendorff_alpha,
    "pairwise_alpha": agreement.pairwise_alpha,
    "concordance": agreement.concordance,
    "cohen_kappa": agreement.cohen_kappa,
    "fleiss_kappa": agreement.fleiss_kappa,
}
_COLUMN_KEYS = ("value", "group", "pair", "unit", "coder", "attribute", "reference", "equal_over", "columns")
_FIGURES = ("estimate", "se", "low", "high", "statistic", "p")


def estimate_all(
    estimates: Mapping[str, Estimate],
    read: Callable[[str, list[str] | None], Columns],
    *,
    seed: int,
    hook: Callable[[str], Callable[..., Any]],
    files: Mapping[str, bytes] | None = None,
) -> dict[str, list[Row]]:
    """The rows of every estimate. `read(name, columns)` gives that estimate's table, with its `where` applied.

    There is at least one row for each, with all of the method's extras, even from an empty table.
    """
    for path, message in schema.check_differences(estimates):
        raise InputError(f"{'.'.join(map(str, path))}: {message}")
    estimators: dict[str, Callable[[Any, Columns], list[Row]]] = {
        "kruskal_wallis": rank_tests.kruskal_wallis,
        "mann_whitney": rank_tests.mann_whitney,
        "mixed_model": _mixed_model,
        "python": partial(outside.python_estimate, hook=hook),
        "command": partial(outside.command_estimate, files=files or {}),
    }
    subtracted = {name for estimate in estimates.values() for name in depends_on(estimate)}
    statistics: dict[str, ByGroup] = {}
    rows: dict[str, list[Row]] = {}
    for name, spec in estimates.items():
        if isinstance(spec, schema.Difference):
            continue
        needed = columns_needed(spec)
        columns = read(name, needed)
        with _estimating(name):
            for column in needed or spec.by:
                if column not in columns:
                    raise InputError(f"no column {column!r}; {suggest(column, columns)}")
            columns = columns if needed is None else {column: columns[column] for column in needed}
            if isinstance(spec, schema.Resampled):
                found = _statistics(spec, columns)
                grouped_rows = [
                    (by, [infer(each, spec.interval_method, spec.bootstrap, seed) for each in terms])
                    for by, terms in found
                ]
                if name in subtracted:
                    statistics[name] = found
            else:
                grouped_rows = [(by, estimators[spec.method](spec, group)) for by, group in split(columns, spec.by)]
        for by, own in grouped_rows:
            for row in own:
                row.by = {**by, **row.by}
        rows[name] = [row for _, own in grouped_rows for row in own]
    sources = {name: spec for name, spec in estimates.items() if isinstance(spec, schema.Resampled)}
    for name, spec in estimates.items():
        if isinstance(spec, schema.Difference):
            with _estimating(name):
                rows[name] = difference(spec, sources, statistics, seed)
    return {name: _finished(rows[name], spec) for name, spec in estimates.items()}


def columns_needed(estimate: Estimate) -> list[str] | None:
    """The columns of its table that an estimate reads; None for all of them. A difference has no table."""
    names = list(estimate.by)
    if isinstance(estimate, schema.Difference):
        return []
    if isinstance(estimate, schema.PythonEstimate | schema.CommandEstimate) and estimate.columns is None:
        return None
    if isinstance(estimate, schema.MixedModel):
        from panelrun.analysis.estimators.mixed.estimate import formula_columns

        names += formula_columns(estimate.formula)
    for key in _COLUMN_KEYS:
        named = vars(estimate).get(key) or ()
        names += [named] if isinstance(named, str) else named
    if isinstance(estimate, schema.Contrast):
        names += estimate.cells[0].when
    if isinstance(estimate, schema.Pooled | schema.AgreementEstimate):
        names += estimate.clusters
    return list(dict.fromkeys(names))


def _mixed_model(spec: schema.MixedModel, columns: Columns) -> list[Row]:
    from panelrun.analysis.estimators.mixed.estimate import mixed_model

    return mixed_model(spec, columns)


def _statistics(spec: schema.Resampled, columns: Columns) -> ByGroup:
    """What kind of values a column holds is settled once, on all of its rows, and not in each `by` group."""
    if isinstance(spec, schema.AgreementEstimate):
        if isinstance(spec, schema.AlphaEstimate):
            check_level(spec, columns)
        return [(by, _AGREEMENTS[spec.method](spec, group)) for by, group in split(columns, spec.by)]
    rows = contrasts.rows_compared(spec, columns)
    scale = ValueScale.of(rows, spec.value, getattr(spec, "range", None), may_be_share=spec.may_be_share)
    return [(by, _MEANS[spec.method](spec, group, scale)) for by, group in split(columns, spec.by)]


@contextmanager
def _estimating(name: str) -> Iterator[None]:
    """Errors name their estimate. 0 / 0 in a draw is expected: it gives NaN, which marks the draw as undefined."""
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError as error:
        raise InputError(f"estimates.{name}: {error}") from error


def _finished(rows: list[Row], spec: Estimate) -> list[Row]:
    for row in rows:
        for figure in _FIGURES:
            if _is_not_finite(getattr(row, figure)):
                setattr(row, figure, None)
                row.reason = row.reason or f"`{figure}` is not a finite number"
        row.extra = {key: None if _is_not_finite(value) else value for key, value in row.extra.items()}
    if spec.correct:
        for family in _families(rows, spec):
            adjust(family, spec.correct)
    return rows


def _families(rows: list[Row], spec: Estimate) -> list[list[Row]]:
    """A mixed model's effects are one family and its tests of terms another. The intercept is in neither."""
    if not isinstance(spec, schema.MixedModel):
        return [rows]
    mark_unadjusted(rows)
    effects = [row for row in rows if row.extra["kind"] == "fixed" and row.term != "Intercept"]
    return [effects, [row for row in rows if row.extra["kind"] == "test"]]


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
