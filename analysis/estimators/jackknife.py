"""The default interval: leave out each cluster in turn, and allow for skew and for clusters that the sample missed.

It is a score interval. It holds each value that lies within t standard errors of the estimate, where the standard
error is the one that the estimate would have if that value were the truth (Wilson 1927). Towards a long tail or away
from a ceiling, that is larger than the one that was seen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panelrun.analysis.estimators.base import Floats, Ints
from panelrun.analysis.estimators.statistic import Statistic, totals_by

UNSEEN_CLUSTERS = 0.5  # how many extreme clusters are imagined on each side, at most
LONG_TAIL = 1.5  # a sample understates the skew of an open scale; this brings 30 log-normal values to 95% coverage


@dataclass(frozen=True)
class Side:
    """How the variance grows as the truth moves away from the estimate in one direction."""

    variance: float
    slope: float
    room: float  # to the end of the scale

    @property
    def _curvature(self) -> float:
        """What brings the variance to zero at the end of the scale. For a share, it is then p (1 − p) / n."""
        return max(self.slope + self.variance / self.room, 0) / self.room

    def variance_at(self, distance: float) -> float:
        if self.room <= 0:
            return self.variance
        return self.variance + max(self.slope * distance - self._curvature * distance**2, 0)

    def arm(self, critical: float) -> float:
        """The distance that is `critical` standard errors."""
        if self.room <= 0:
            return 0.0
        square, linear = 1 / critical**2 + self._curvature, self.slope / 2
        score = (linear + math.sqrt(linear**2 + square * self.variance)) / square
        return min(max(score, critical * math.sqrt(self.variance)), self.room)


class Jackknife:
    """A statistic's variance and degrees of freedom, from leaving out each cluster in turn."""

    def __init__(self, statistic: Statistic) -> None:
        self._statistic, self._ways = statistic, statistic.clusters.ways
        self._weights = [totals_by(way, statistic.weights) for way in self._ways]
        self._pulls = [pulls(statistic, way) for way in self._ways]
        self.df = min(degrees_of_freedom(side) for weights in self._weights for side in weights.T)
        self.is_defined = all(np.isfinite(each).all() for each in self._pulls)
        variances = [_variance(each) for each in self._pulls]
        if len(self._ways) > 1:
            shared = _variance(pulls(statistic, np.arange(statistic.clusters.count)))
            variances.append(sum(variances) - (len(self._ways) - 1) * shared)
        # Crossed ways each count what is in their intersections (Cameron et al. 2011). Taking that out may overshoot.
        self.variance = max(variances)

    def sides(self) -> tuple[Side, Side] | None:
        """Below and above the estimate. None for Student's case: single observations with no ceiling or skew."""
        statistic, scale = self._statistic, self._statistic.scale
        unseen = [self._unseen(*way) for way in zip(self._ways, self._pulls, self._weights, strict=True)]
        seen = np.concatenate(self._pulls)
        is_skewed = abs((seen**3).sum()) > 2 * math.sqrt(6) * (seen @ seen) ** 1.5 / len(seen)  # by two standard errors
        if not (statistic.has_repeats or any(unseen) or len(self._ways) > 1 or is_skewed):
            return None
        counts = [int((weights > 0).sum(axis=0).min()) for weights in self._weights]
        # A sample that missed a long tail shows no skew. So each side gets at least half the skew's standard error.
        least_slope = math.sqrt(6 / len(seen)) / 2 * math.sqrt(self.variance / len(seen))
        sides = []
        for end, sign in enumerate((-1, 1)):
            reach = max(sign * (scale.extremes[end] - statistic.estimate), 0) if scale.extremes else 0
            imagined = [(number, reach / count) for number, count in zip(unseen, counts, strict=True)]
            slope = _slope(sign * seen, [*imagined, (UNSEEN_CLUSTERS, scale.steps[end])])
            slope *= LONG_TAIL if is_skewed and np.isinf(scale.limits).all() else 1
            sides.append(Side(self.variance, max(slope, least_slope), sign * (scale.limits[end] - statistic.estimate)))
        return sides[0], sides[1]

    def _unseen(self, way: Ints, pull: Floats, weights: Floats) -> float:
        """How many extreme clusters to imagine.

        None, while the clusters spread over the scale. Once most lie at its ends or share one value, their spread
        says little of how far the rare others lie.
        """
        share = (weights / weights.sum(axis=0)).mean(axis=1)
        own_values = np.sort(pull * (1 - share) / share)
        steps = np.flatnonzero(np.diff(own_values) > 1e-7 * self._statistic.magnitude)
        piled = (np.diff(steps, prepend=-1, append=len(pull) - 1).max() - 1) / (len(pull) - 1)
        if (places := self._statistic.scale.places) is not None:
            answers, heights = totals_by(way, places).reshape(-1, 2).T
            height = heights[answers > 0] / answers[answers > 0]
            piled = max(piled, np.mean((2 * height - 1) ** 2))
        return UNSEEN_CLUSTERS * float(max(2 * piled - 1, 0)) ** 2


def pulls(statistic: Statistic, way: Ints) -> Floats:
    """How much higher the estimate is with each cluster than without it."""
    value, totals = statistic.centred or statistic.value, statistic.sums.sum(axis=0, keepdims=True)
    return value(totals) - value(totals - totals_by(way, statistic.sums))


def degrees_of_freedom(weights: Floats) -> float:
    """Satterthwaite's, if clusters of these weights varied alike (after Bell and McCaffrey 2002).

    Equal weights give k − 1. A pull is a × (the cluster's value − the mean), so the pulls' covariance is
    diag(a²) + a b' + b a'.
    """
    share = weights[weights > 0] / weights.sum()
    if np.ptp(share) <= 1e-12 * share[0]:
        return len(share) - 1
    a = share / (1 - share)
    b = a * (share @ share / 2 - share)
    trace = a @ a + 2 * a @ b
    return max(float(trace**2 / (a**2 @ a**2 + 4 * a**3 @ b + 2 * (a @ b) ** 2 + 2 * (a @ a) * (b @ b))), 1.0)


def _variance(pull: Floats) -> float:
    return float(pull @ pull * (len(pull) - 1) / len(pull))


def _slope(seen: Floats, imagined: Sequence[tuple[float, float]]) -> float:
    """Tilting a distribution raises its variance by its third moment over its second, for each unit of its mean.

    A long tail on the other side is no evidence against an imagined cluster on this one.
    """
    squares = seen * seen
    second = squares.sum() + sum(number * pull**2 for number, pull in imagined)
    third = max(float(squares @ seen), 0) + sum(number * pull**3 for number, pull in imagined)
    return float(third / second) if second else 0.0
