"""Cohen's and Fleiss' kappa for nominal codings, as functions of per-cluster sums."""

import numpy as np

from panelrun.analysis.estimators.alpha import can_tabulate
from panelrun.analysis.estimators.codings import Codings, Tally
from panelrun.analysis.estimators.columns import Floats, Ints
from panelrun.analysis.estimators.statistic import Statistic, undefined

_Shares = tuple[Ints, Ints, Floats]  # unit, category, and the share of that unit's codings


def cohen(term: str, pair: Codings) -> Statistic:
    """Two coders; chance agreement comes from each one's own shares (Cohen 1960)."""
    tally = Tally.of(pair)
    if tally.fault:
        return undefined(term, tally.fault, len(tally.unit_size))
    both = pair.value[np.bincount(pair.unit)[pair.unit] == 2]
    first, second = np.searchsorted(tally.values, both).reshape(-1, 2).T
    units, whole = np.arange(len(first)), np.ones(len(first))
    return _kappa(term, tally, (units, first, whole), (units, second, whole))


def fleiss(term: str, codings: Codings) -> Statistic:
    """Chance agreement comes from the pooled shares (Fleiss 1971). Units weigh alike, however many coded them."""
    tally = Tally.of(codings)
    if tally.fault:
        return undefined(term, tally.fault, len(tally.unit_size))
    pooled = tally.unit, tally.category, tally.times / tally.unit_size[tally.unit]
    return _kappa(term, tally, pooled, pooled)


def _kappa(term: str, tally: Tally, first: _Shares, second: _Shares) -> Statistic:
    size, categories = tally.unit_size, len(tally.values)
    agreement = (tally.per_unit(tally.times**2) - size) / (size * (size - 1))
    if can_tabulate(2 * categories, len(tally.cluster_codes)):
        margins = [np.zeros((len(tally.cluster_codes), categories)) for _ in range(2)]
        for margin, (unit, category, share) in zip(margins, (first, second), strict=True):
            np.add.at(margin, (tally.unit_cluster[unit], category), share)
    else:
        margins = _first_order_margins(tally, first, second)

    def value(totals: Floats) -> Floats:
        units = totals[:, 0]
        own, other = np.split(totals[:, 2:], 2, axis=1)
        chance = (own * other).sum(axis=1) / units**2
        return np.where(chance < 1 - 1e-12, (totals[:, 1] / units - chance) / (1 - chance), np.nan)

    sums = np.column_stack([tally.per_cluster(np.ones(len(size))), tally.per_cluster(agreement), *margins])
    return tally.statistic(term, sums, value, "nominal")


def _first_order_margins(tally: Tally, first: _Shares, second: _Shares) -> list[Floats]:
    """Two single columns whose product is that of the full margins: exactly in the data, to first order in a draw."""
    columns = []
    for (unit, category, share), (_, other_category, other_share) in ((first, second), (second, first)):
        other_total = np.bincount(other_category, other_share, len(tally.values))
        matches = np.bincount(tally.unit_cluster[unit], share * other_total[category])
        columns.append(matches / np.sqrt(matches.sum() or 1))
    return columns
