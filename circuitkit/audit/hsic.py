"""The Hilbert-Schmidt independence criterion for two samples of numbers, with Gaussian kernels.

A kernel matrix is held as a few columns whose product it is, so that a permutation costs n, not n squared.
"""

import numpy

from circuitkit.engine import Floats

NEGLIGIBLE = 1e-10  # of a kernel's entries, which are at most 1
NARROWEST = 0.01  # of the samples' range: where most values are equal, the median is 0


def shared_width(x: Floats, y: Floats) -> float:
    """Return the median of abs(x[i] - y[j]), by bisection."""
    ordered, whole = numpy.sort(y), float(numpy.ptp([x, y]))
    low, high = 0.0, whole
    for _ in range(50):
        middle = (low + high) / 2
        n_within = (ordered.searchsorted(x + middle, "right") - ordered.searchsorted(x - middle)).sum()
        low, high = (low, middle) if 2 * n_within >= len(x) * len(y) else (middle, high)
    return max(high, NARROWEST * whole)


def features(x: Floats, width: float) -> Floats:
    """Return features [example, feature] by Cholesky's method, taking next the example that is least
    explained.
    """
    columns, unexplained = numpy.zeros((len(x), 0)), numpy.ones(len(x))
    while unexplained.max() > NEGLIGIBLE:
        pivot = unexplained.argmax()
        kernel = numpy.exp(-numpy.square(x - x[pivot]) / (2 * width**2))
        column = (kernel - columns @ columns[pivot]) / numpy.sqrt(unexplained[pivot])
        columns, unexplained = numpy.column_stack([columns, column]), unexplained - column**2
    return columns


def hsic(first: Floats, second: Floats) -> float:
    """Compute tr(HKH HLH) / (n - 1)^2, from the two samples' features."""
    return float(numpy.square((first - first.mean(0)).T @ second).sum()) / (len(first) - 1) ** 2
