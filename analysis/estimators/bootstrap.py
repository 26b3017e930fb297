"""The bootstrap intervals, which a study may ask for in place of the default."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelrun.analysis.estimators.columns import Floats
from panelrun.analysis.estimators.draws import crossed_totals, resampled_totals
from panelrun.analysis.estimators.statistic import Statistic, moments, totals_by
from panelrun.analysis.estimators.student import Z_95, t_95

MIN_STUDENTISED_CLUSTERS = 6  # with fewer, too many draws repeat one cluster and have no standard error


class Interval(NamedTuple):
    method: str
    low: float
    high: float
    se: float
    df: float


def bootstrap_interval(statistic: Statistic, method: str, draws: int, seed: int) -> tuple[Interval | None, int]:
    """The interval, unless the statistic is undefined in most draws; and in how many it is.

    - studentised: the symmetric bootstrap-t (Hall 1988). Where it does not exist, the expanded one stands in.
    - percentile: the draws' 2.5% and 97.5% points (Efron and Tibshirani 1993). Too narrow with few clusters.
    - expanded: that interval, stretched about the estimate by (t / z) × √(k / (k − 1)) for k clusters. These are the
      two factors by which it is too narrow (Hesterberg 2015). Hesterberg moves the percentiles instead, which cannot
      reach beyond the draws and so falls short under about seven clusters.
    """
    estimate, clusters, ways = statistic.estimate, statistic.fewest_clusters, statistic.clusters.ways
    sums = statistic.sums if len(ways) > 1 else totals_by(ways[0], statistic.sums)
    if statistic.is_mean:
        sums = moments(sums[:, 0], sums[:, 1])
    studentise = method == "studentised" and statistic.is_mean and len(ways) == 1
    chunks: Iterator[Floats] = (
        resampled_totals(sums, draws, seed) if len(ways) == 1 else crossed_totals(sums, ways, draws, seed)
    )
    value_chunks, error_chunks = [], []
    for totals in chunks:
        value_chunks.append(statistic.value(totals))
        if studentise:
            error_chunks.append(_standard_error(totals, clusters))
    values = np.concatenate(value_chunks)
    defined = np.isfinite(values)
    values, undefined = values[defined], draws - int(defined.sum())
    if undefined > draws / 2:
        return None, undefined
    if studentise and clusters >= MIN_STUDENTISED_CLUSTERS:
        errors = np.concatenate(error_chunks)[defined]
        # A variance is a difference of sums, so rounding leaves up to 1e-8 of a standard error where there is none.
        varies = errors > 1e-6 * errors.max()
        pivots = np.sort(np.where(varies, np.abs(values - estimate) / errors, np.inf))
        if math.isfinite(critical := _quantile(pivots, 0.95)):
            se = float(_standard_error(sums.sum(axis=0, keepdims=True), clusters)[0])
            return Interval(method, estimate - critical * se, estimate + critical * se, se, clusters - 1), undefined
    values = np.sort(values)
    low, high, se = _quantile(values, 0.025), _quantile(values, 0.975), float(values.std(ddof=1))
    if method == "percentile":
        return Interval(method, low, high, se, math.inf), undefined
    unbias = math.sqrt(clusters / (clusters - 1))
    stretch = unbias * t_95(clusters - 1) / Z_95
    low, high = estimate + stretch * (low - estimate), estimate + stretch * (high - estimate)
    return Interval("expanded", low, high, se * unbias, clusters - 1), undefined


def _standard_error(totals: Floats, clusters: int) -> Floats:
    """A mean's, from the totals of its `moments`. Cluster-robust; with one row a cluster, the usual s / √n."""
    rows, shift = totals[:, 0], totals[:, 1] / totals[:, 0]
    squared_residuals = totals[:, 4] - 2 * shift * totals[:, 3] + shift**2 * totals[:, 2]
    return np.asarray(np.sqrt(np.maximum(squared_residuals, 0) * clusters / (clusters - 1)) / rows)


def _quantile(ascending: Floats, share: float) -> float:
    """NumPy's default (linear) quantile, without its overhead, which would be a tenth of a small estimate's time."""
    below, fraction = divmod(share * (len(ascending) - 1), 1)
    lower, upper = ascending[int(below) : int(below) + 2].tolist()
    return float(lower + fraction * (upper - lower))
