"""Intervals at any level, for rows that are corrected for their number. SciPy is slow to import."""

import math

from circuitkit.audit.outcomes import LEVEL, Estimate
from circuitkit.engine import Floats
from circuitkit.statistics.arrays import fieller


def t_point(degrees: float, level: float) -> float:
    """Return the critical value of Student's t, for a two-sided interval.

    With infinite degrees of freedom it is the normal's.
    """
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - level / 2))


def at_most(k: int, n: int, chance: float) -> float:
    """Return the binomial chance of k successes or fewer."""
    from scipy.special import bdtr

    return float(bdtr(min(k, n), n, chance)) if k >= 0 else 0.0


def at_least(k: int, n: int, chance: float) -> float:
    return at_most(n - k, n, 1 - chance)


def ratio(top: Floats, bottom: Floats, level: float = LEVEL) -> Estimate:
    """Estimate sum(top) / sum(bottom), with Fieller's interval."""
    n, total = len(top), float(bottom.sum())
    value = float(top.sum()) / total if total else 0.0
    if n < 2 or not total:
        return Estimate(value, -math.inf, math.inf, n, math.inf)
    reach = mean(top - value * bottom, level).reach * n / abs(total)
    return Estimate(value, *fieller(top, bottom, t_point(n - 1, level)), n, reach)


def around(value: float, reach: float, n: int) -> Estimate:
    return Estimate(value, value - reach, value + reach, n, reach)


def mean(values: Floats, level: float = LEVEL) -> Estimate:
    n = len(values)
    reach = t_point(n - 1, level) * float(values.std(ddof=1)) / math.sqrt(n) if n > 1 else math.inf
    return around(float(values.mean()), reach, n)


def half_width(estimate: Estimate) -> float:
    return (estimate.high - estimate.low) / 2


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Estimate the first less the second, where they are not paired, so that their errors add in squares."""
    reach = math.hypot(half_width(first), half_width(second))
    return around(first.value - second.value, reach, min(first.n, second.n))


def share(k: int, n: int, level: float = LEVEL) -> Estimate:
    """Estimate a share, with Wilson's interval."""
    z = t_point(math.inf, level)
    middle, half = (k + z * z / 2) / (n + z * z), z * math.sqrt(k * (1 - k / n) + z * z / 4) / (n + z * z)
    return Estimate(k / n, middle - half, middle + half, n, max(half, z * math.sqrt(k * (1 - k / n)) / n))
