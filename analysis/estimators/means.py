"""Means and proportions over rows, the scale that they lie on, and how far missing answers could move them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from panelrun.analysis.estimators.clusters import clusters_of_rows
from panelrun.analysis.estimators.columns import Columns, Floats, Ints, Scalar, numbers, renumber, sums, take
from panelrun.analysis.estimators.statistic import UNBOUNDED, Scale, Span, Statistic, undefined
from panelrun.analysis.estimators.strata import Strata, mean_of
from panelrun.errors import InputError
from panelrun.study.estimate_schema import Mean, Proportion


@dataclass(frozen=True)
class ValueScale:
    """The lowest and highest values that are possible or, if that is not known, that were seen."""

    ends: Span
    is_known: bool

    @classmethod
    def of(cls, columns: Columns, name: str, declared: Span | None, *, may_be_share: bool = True) -> "ValueScale":
        """From all of an estimate's rows, since one `by` group may show a single value."""
        values = numbers(columns, name)
        values = values[~np.isnan(values)]
        if declared and len(outside := values[(values < declared[0]) | (values > declared[1])]):
            lowest, highest = declared
            raise InputError(f"column {name!r} has {outside.max():g}, outside the `range` [{lowest:g}, {highest:g}]")
        # Fractions that reach 1 and no further are shares too, such as each item's share of right answers.
        looks_like_share = is_share(values) or (values.min() >= 0 and values.max() == 1)
        if declared or (looks_like_share and (may_be_share or not len(values))):
            return cls(declared or (0.0, 1.0), is_known=True)
        return cls((float(values.min()), float(values.max())), is_known=False)

    def of_contrast(self, weights: Floats, values: Floats, cluster: Ints, cell: Ints) -> Scale:
        """The scale of a weighted sum of cell means, given the answers that went into it. A mean has one cell."""
        (lowest, highest), cells = self.ends, len(weights)
        ends = np.outer(weights, self.ends)
        extremes = float(ends.min(axis=1).sum()), float(ends.max(axis=1).sum())
        if not self.is_known:
            return Scale(UNBOUNDED, extremes)
        position, count = renumber(cluster)
        place = position * cells + cell
        answers = np.bincount(place, minlength=count * cells)
        heights = sums(place, (values - lowest) / (highest - lowest), count * cells)
        return Scale(extremes, extremes, places=np.column_stack([answers, heights]).reshape(count, cells, 2))


def is_share(values: Floats) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def mean(spec: Mean, columns: Columns, scale: ValueScale) -> list[Statistic]:
    """The mean over rows that have a value. A larger cluster weighs more: the ratio estimator of Cochran (1977)."""
    values, strata = numbers(columns, spec.value), Strata.of(spec, columns)
    statistic, cluster = _over_rows(spec, columns, values, strata, scale)
    extra = dict(statistic.extra)
    if spec.range:
        lowest, highest = (_filled(values, strata, extreme) for extreme in spec.range)
        extra |= sensitivity(statistic.estimate, lowest, highest, spec.against)
    values = values[~np.isnan(values)]
    bounds = spec.range or ((0.0, 1.0) if is_share(values) else UNBOUNDED)
    # Nothing but ones could as well be the lowest of some ratings, so there the scale must be known.
    if statistic.n and (spec.range or columns[spec.value].dtype == bool or (is_share(values) and np.ptp(values))):
        statistic = replace(statistic, at_least=_unseen_clusters(values, cluster, statistic.estimate, bounds))
    return [replace(statistic, null=spec.against, bounds=bounds, extra=extra)]


def proportion(spec: Proportion, columns: Columns, scale: ValueScale) -> list[Statistic]:
    """The share of ones."""
    values = numbers(columns, spec.value)
    if len(others := values[(values != 0) & (values != 1) & ~np.isnan(values)]):
        raise InputError(f"column {spec.value!r} has {others.max():g}; a proportion takes 0 and 1, or true and false")
    statistic, _ = _over_rows(spec, columns, values, Strata.of(spec, columns), scale)
    return [replace(statistic, bounds=(0.0, 1.0), extra={"successes": int(np.nansum(values)), **statistic.extra})]


def _over_rows(
    spec: Mean | Proportion, columns: Columns, values: Floats, strata: Strata, scale: ValueScale
) -> tuple[Statistic, Ints]:
    """The statistic, and the cluster of each row that has a value."""
    answered = ~np.isnan(values)
    extra: dict[str, Scalar] = {"missing": int((~answered).sum())}
    if strata.columns:
        extra["levels"] = strata.count
    values, level = values[answered], strata.codes[answered]
    clusters, cluster = clusters_of_rows(spec, take(columns, answered), values, level)
    reason = strata.lacking(np.bincount(level, minlength=strata.count) > 0, "value")
    if reason or not len(values):
        return replace(undefined(spec.method, reason or "no rows have a value"), extra=extra), cluster
    statistic = mean_of(spec.method, values, cluster, clusters, level)
    are_independent = statistic.is_mean and statistic.clusters.fewest == len(values) and len(clusters.ways) == 1
    return replace(
        statistic,
        is_binomial=are_independent and scale.is_known and scale.ends == (0, 1) and is_share(values),
        scale=scale.of_contrast(np.ones(1), values, cluster, np.zeros_like(cluster)),
        extra=extra,
    ), cluster


def _filled(values: Floats, strata: Strata, extreme: float) -> float:
    """The estimate if every missing answer had this value."""
    if not len(values):
        return math.nan
    filled = np.where(np.isnan(values), extreme, values)
    if strata.count == 1:
        return math.fsum(filled.tolist()) / len(filled)
    return float((sums(strata.codes, filled, strata.count) / np.bincount(strata.codes)).mean())


def _unseen_clusters(values: Floats, cluster: Ints, estimate: float, bounds: Span) -> Span | None:
    """Where most clusters lie wholly at one end of the scale, a bootstrap cannot tell how far the rare others reach.

    A kind that none of k clusters shows may still be 1 − 0.025^(1/k) of all (Hanley and Lippman-Hand 1983). This is
    the span from the estimate to where that many at the scale's other end would take it.
    """
    for end, other in (bounds, bounds[::-1]):
        if np.mean(at_end := np.bincount(cluster, values != end) == 0) > 0.5:
            moved = estimate + (1 - 0.025 ** (1 / len(at_end))) * (other - estimate)
            return min(estimate, moved), max(estimate, moved)
    return None


def sensitivity(estimate: float, lowest: float, highest: float, null: float | None) -> dict[str, Scalar]:
    """Worst-case bounds (Manski 1989). The sign flips if some way of filling the gaps changes its side of the null."""
    if math.isnan(lowest):
        return dict.fromkeys(("sensitivity_low", "sensitivity_high", "sign_flip"))
    flips = None
    if null is not None and not math.isnan(estimate):
        # Rounded, so that an exact tie with the null is not given a sign by floating-point error.
        flips = len({np.sign(round(figure - null, 12)) for figure in (estimate, lowest, highest)}) > 1
    return {"sensitivity_low": lowest, "sensitivity_high": highest, "sign_flip": flips}
