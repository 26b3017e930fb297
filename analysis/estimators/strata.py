"""The levels of `equal_over`, and means in which they weigh equally."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from panelrun.analysis.estimators.clusters import Clusters, is_nested
from panelrun.analysis.estimators.columns import (
    Columns,
    Floats,
    Groups,
    Ints,
    Mask,
    grouped,
    label_text,
    renumber,
    sums,
)
from panelrun.analysis.estimators.statistic import Statistic, moments, undefined
from panelrun.study.estimate_base import Pooled


@dataclass(frozen=True)
class Strata:
    """Each row's level. Without `equal_over` there is one."""

    codes: Ints
    count: int
    columns: tuple[str, ...]
    groups: Groups
    in_groups: Ints  # each level's number there

    @classmethod
    def of(cls, spec: Pooled, columns: Columns, compared: Collection[str] = ()) -> "Strata":
        names = spec.strata_besides(compared)
        rows = len(next(iter(columns.values())))
        groups = grouped(columns, names, role="level to weight by") if names else Groups(np.zeros(rows, np.intp), 1)
        return cls(groups.codes, groups.count, names, groups, np.arange(groups.count))

    def only(self, rows: Mask | Ints) -> "Strata":
        used = np.flatnonzero(np.bincount(self.codes[rows]))
        return replace(self, codes=renumber(self.codes[rows])[0], count=len(used), in_groups=self.in_groups[used])

    def lacking(self, has_data: Mask, what: str) -> str | None:
        """Why there is no pooled figure, if some levels have data and others do not."""
        if has_data.all() or not has_data.any():
            return None
        labels = self.groups.labels()[self.in_groups[np.argmin(has_data)]]
        level = ", ".join(f"{name} = {label_text(label)}" for name, label in zip(self.columns, labels, strict=True))
        return f"{level} has no {what}, and a figure over the others would be another estimate"

    def shared(self, cell: Ints, cells: int) -> Mask:
        """The rows of the levels that lie in every cell, or all rows if there is no such level.

        A judge that skips its own answers has none to compare with another model's.
        """
        everywhere = np.asarray(self._present(cell, cells).all(axis=1))
        return np.asarray((everywhere | ~everywhere.any())[self.codes])

    def _present(self, cell: Ints, cells: int) -> Mask:
        return np.bincount(self.codes * cells + cell, minlength=self.count * cells).reshape(-1, cells) > 0

    def needed(self, cell: Ints, cells: int) -> Mask:
        """Levels × cells: where a level must have answers.

        That is everywhere, unless the cells divide the levels between them, as when families of models are compared.
        """
        present = self._present(cell, cells)
        kinds = np.unique(present, axis=0) if not present.all() else present[:1]
        return present if (kinds.sum(axis=0) == 1).all() else np.ones_like(present)


def mean_of(
    term: str, values: Floats, cluster: Ints, clusters: Clusters, level: Ints | None = None, block: Ints | None = None
) -> Statistic:
    """The mean of `values`, each of which lies in the given one of `clusters`.

    With `level` it is the plain mean of the levels' means. With each level's `block`, it is the sum of such means.
    """
    if not len(values):
        return undefined(term, "no rows have a value")
    position, count = renumber(cluster)
    clusters = clusters.only(np.flatnonzero(np.bincount(cluster)))
    # Centring keeps the sums of squares accurate. On a value from the data, it also keeps whole numbers whole.
    centre = float(np.partition(values, len(values) // 2)[len(values) // 2])
    size, magnitude = np.bincount(position).astype(np.float64), float(np.abs(values).max())
    if level is None or ((block is None or not block.any()) and _weigh_alike(position, count, level)):
        return Statistic(
            term,
            len(values),
            moments(size, sums(position, values - centre, count)),
            lambda totals: (totals[:, 1] + centre * totals[:, 0]) / totals[:, 0],
            clusters,
            size[:, None],
            centred=lambda totals: totals[:, 1] / totals[:, 0],
            is_mean=True,
            has_repeats=count < len(values),
            magnitude=magnitude,
        )
    levels = int(level.max()) + 1
    place = position * levels + level
    sizes = np.bincount(place, minlength=count * levels).reshape(count, levels)
    table = np.hstack([sizes, sums(place, values - centre, count * levels).reshape(count, levels)], dtype=np.float64)
    blocks = np.ones((levels, 1)) if block is None else np.eye(block.max() + 1)[block]
    # Where the levels are themselves clusters, resampling leaves some out. A fixed level cannot be done without.
    are_sampled = any(is_nested(level, way[position]) for way in clusters.ways)

    def pooled(totals: Floats, origin: float) -> Floats:
        rows = totals[:, :levels]
        means = (totals[:, levels:] + origin * rows) / rows
        counted = rows > 0 if are_sampled else np.ones_like(rows, dtype=bool)
        return np.asarray((np.where(counted, means, 0) @ blocks / (counted @ blocks)).sum(axis=1))

    return Statistic(
        term,
        len(values),
        table,
        lambda totals: pooled(totals, centre),
        clusters,
        sizes / sizes.sum(axis=0) @ blocks,
        centred=lambda totals: pooled(totals, 0.0),
        magnitude=magnitude,
    )


def _weigh_alike(cluster: Ints, clusters: int, level: Ints) -> bool:
    """Whether the plain mean already weighs the levels equally."""
    sizes = np.bincount(level)
    if len(sizes) == 1 or np.ptp(sizes):
        return len(sizes) == 1
    if clusters == len(cluster) or clusters * len(sizes) > len(cluster):
        return clusters == len(cluster)
    within = np.bincount(cluster * len(sizes) + level, minlength=clusters * len(sizes)).reshape(clusters, -1)
    return bool((within == within[:, :1]).all())
