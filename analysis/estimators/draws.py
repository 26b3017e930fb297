"""The one definition of a bootstrap draw: k clusters taken with replacement from k (Field and Welsh 2007)."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from panelrun.analysis.estimators.columns import Floats, Ints

MAX_LISTED_CLUSTERS = 2_000  # with more, picking each cluster of each draw takes too long
COUNTED_PATTERNS = 128
_CHUNK_CELLS = 2**17
_CHUNK_DRAWS = 2_500


def resampled_totals(sums: Floats, draws: int, seed: int) -> Iterator[Floats]:
    """Each draw's totals of the per-cluster `sums`, a chunk of draws at a time."""
    seed %= 2**64
    clusters = len(sums)
    if clusters > MAX_LISTED_CLUSTERS:
        yield from _by_pattern(sums, draws, seed)
        return
    step = min(_CHUNK_DRAWS, _CHUNK_CELLS // clusters)
    for start in range(0, draws, step):
        yield _times_drawn(seed, clusters, start, min(step, draws - start)).astype(np.float64) @ sums


def crossed_totals(sums: Floats, ways: Sequence[Ints], draws: int, seed: int) -> Iterator[Floats]:
    """Each way's clusters are drawn apart, and a combination counts as often as their product (Owen 2007)."""
    generator, step = np.random.default_rng(seed % 2**64), max(1, _CHUNK_CELLS // len(sums))
    for start in range(0, draws, step):
        times = np.ones((min(step, draws - start), len(sums)))
        for way in ways:
            clusters = int(way.max()) + 1
            times *= generator.multinomial(clusters, np.full(clusters, 1 / clusters), size=len(times))[:, way]
        yield times @ sums


@lru_cache(maxsize=256)  # at most 32 MB; a study's estimates mostly resample the same number of clusters
def _times_drawn(seed: int, clusters: int, start: int, draws: int) -> NDArray[np.uint8]:
    picks = np.random.default_rng([seed, start]).integers(clusters, size=(draws, clusters))
    picks += np.arange(0, draws * clusters, clusters)[:, None]
    return np.bincount(picks.ravel(), minlength=draws * clusters).astype(np.uint8).reshape(draws, clusters)


def _by_pattern(sums: Floats, draws: int, seed: int) -> Iterator[Floats]:
    """Draws whose cost does not grow with the number of clusters.

    Clusters with equal sums are one pattern, and how often each pattern is drawn is multinomial, which is exact.
    If there are too many patterns, only the most outlying are counted in that way. The total of the others is drawn
    from the normal law with its exact mean and covariance, which is close because no outlier is left among them.
    """
    patterns, copies = _distinct_rows(sums)
    spread = sums.std(axis=0)
    distance = np.abs((patterns - sums.mean(axis=0)) / np.where(spread > 0, spread, 1)).max(axis=1)
    outlying_first = np.argsort(-distance, kind="stable")
    counted, others = outlying_first[:COUNTED_PATTERNS], outlying_first[COUNTED_PATTERNS:]
    shares = copies[counted] / len(sums)
    if len(others):
        weights = copies[others] / copies[others].sum()
        mean = weights @ patterns[others]
        covariance_root = np.linalg.qr((patterns[others] - mean) * np.sqrt(weights)[:, None], mode="r")
        shares = np.append(shares, copies[others].sum() / len(sums))
    generator = np.random.default_rng(seed)
    for start in range(0, draws, _CHUNK_DRAWS):
        times = generator.multinomial(len(sums), shares, size=min(_CHUNK_DRAWS, draws - start)).astype(np.float64)
        totals = times[:, : len(counted)] @ patterns[counted]
        if len(others):
            noise = generator.standard_normal((len(times), len(covariance_root))) @ covariance_root
            totals += times[:, -1:] * mean + np.sqrt(times[:, -1:]) * noise
        yield totals


def _distinct_rows(sums: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """As `np.unique(axis=0)`, which is several times slower."""
    ordered = sums[np.lexsort(sums.T)]
    starts = np.flatnonzero(np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1)))
    return ordered[starts], np.diff(starts, append=len(sums))
