"""The interval for a share of independent rows."""

import math

from panelrun.analysis.estimators.student import Z_95


def wilson(successes: int, n: int) -> tuple[float, float]:
    """The score interval of Wilson (1927).

    Written out, because SciPy has it only in `scipy.stats`, which takes longer to import than a small run takes.
    """
    share = successes / n
    centre = (successes + Z_95**2 / 2) / (n + Z_95**2)
    arm = Z_95 * math.sqrt(n * share * (1 - share) + Z_95**2 / 4) / (n + Z_95**2)
    return (centre - arm if successes else 0.0), (centre + arm if successes < n else 1.0)
