"""The statistics again, from their definitions, to check the SQL against."""

import numpy
from scipy import optimize, stats


def ratio_with_interval(a, b):
    """mean(a) / mean(b), and the ends of the set of r for which a t-test accepts that mean(a - r b) is 0."""
    a, b = numpy.asarray(a), numpy.asarray(b)
    ratio = a.mean() / b.mean()
    if stats.ttest_1samp(b, 0).pvalue >= 0.05:
        return ratio, -numpy.inf, numpy.inf

    def excess(r):
        return abs(numpy.mean(a - r * b)) - stats.t.ppf(0.975, len(a) - 1) * stats.sem(a - r * b)

    if excess(ratio) >= 0:
        return ratio, ratio, ratio
    return ratio, *(optimize.brentq(excess, ratio, ratio + side * 1e6) for side in (-1, 1))


def picked(row, *names):
    return tuple(row[name] for name in names)
