"""One circuit's values, and what the tests work out from them."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from circuitkit.audit import intervals
from circuitkit.audit.outcomes import LEVEL, Decision, Estimate, undecided
from circuitkit.engine import Floats


class Values(NamedTuple):
    """Each is by distinct example, in the order of their rows."""

    rows: NDArray[numpy.int64]
    clean: Floats
    corrupt: Floats
    circuit: Floats
    weights: Floats  # how many identical rows each stands for

    @classmethod
    def of(cls, first_copies: Sequence[int], clean: Floats, corrupt: Floats, circuit: Floats) -> "Values":
        """Build them from values by row, and the number of the first row that is identical to each."""
        rows, example, counts = numpy.unique(first_copies, return_inverse=True, return_counts=True)
        clean, corrupt, circuit = (numpy.bincount(example, x) / counts for x in (clean, corrupt, circuit))
        return cls(rows, clean, corrupt, circuit, counts.astype(float))

    def mean(self, values: Floats) -> float:
        """Return the mean over all the rows."""
        return float(values @ self.weights / self.weights.sum())

    def ratio(self, top: Floats, bottom: Floats, level: float = LEVEL) -> Estimate:
        """Estimate the ratio of their means."""
        return intervals.ratio(top * self.weights, bottom * self.weights, level)

    @property
    def gap(self) -> float:
        """Return the gap between the baselines, which is the metric's change for a unit of F."""
        return abs(self.mean(self.clean - self.corrupt))

    @property
    def too_noisy(self) -> Decision | None:
        """If the gap between the baselines cannot be told from 0, say what would show it."""
        if math.isfinite(self.faithfulness().low):
            return None
        gaps = (self.clean - self.corrupt) * self.weights / self.weights.mean()
        return undecided(len(self.rows), intervals.mean(gaps).reach, self.gap, False)

    def faithfulness(self, level: float = LEVEL) -> Estimate:
        return self.gain_over(self.corrupt, level)

    def gain_over(self, other: Floats, level: float = LEVEL) -> Estimate:
        """Return its F less that of another circuit with these values."""
        return self.ratio(self.circuit - other, self.clean - self.corrupt, level)

    def distance(self, other: Floats) -> float:
        """Return Shi et al.'s distance: errors are squared, so that they do not cancel, and overshooting does
        not win.
        """
        return self.mean(numpy.square(self.circuit - other))

    @property
    def distance_to_model(self) -> float:
        return self.distance(self.clean)

    def on(self, rows: Collection[int]) -> "Values":
        chosen = numpy.isin(self.rows, list(rows))
        return Values(self.rows[chosen], *(column[chosen] for column in self[1:]))
