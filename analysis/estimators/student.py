"""Student's t distribution. SciPy is loaded late: checking a study on empty tables must not wait for it."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def t_95(df: float) -> float:
    from scipy.special import stdtrit

    return Z_95 if math.isinf(df) else float(stdtrit(df, 0.975))


def t_test(distance: float, se: float, df: float) -> tuple[float | None, float]:
    """t and its two-sided p. With no standard error, any distance is decisive and t has no value."""
    from scipy.special import stdtr

    if not se:
        return None, 0.0 if distance else 1.0
    return distance / se, float(2 * stdtr(df, -abs(distance / se)))


def t_from_interval(
    estimate: float, null: float, low: float, high: float, df: float
) -> tuple[float | None, float | None]:
    """t and its two-sided p, from the arm of the interval that faces the null (after Altman and Bland 2011).

    So p is under 0.05 exactly when the interval leaves the null out.
    """
    arm = estimate - low if estimate > null else high - estimate
    return t_test(estimate - null, arm / t_95(df), df) if arm > 0 else (None, None)
