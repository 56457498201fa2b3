"""Looking at F on ever more examples, with an interval that holds however early the looking stops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from circuitkit.audit.intervals import t_point
from circuitkit.audit.values import Values
from circuitkit.engine import Floats

FIRST_LOOK = 16  # examples. Each later look has twice as many.
LEVEL = 0.01  # the chance that any of a score's intervals misses its F, shared equally among the looks
ABOVE, BELOW, OUT, UNDECIDED = "above", "below", "out", "undecided"
LOOK = "look"  # the role of a result on a sample that a later one has outgrown


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def nearest(self) -> float:
        """Return how near to 1 its F can be."""
        return max(0, self.low - 1, 1 - self.high)

    @property
    def furthest(self) -> float:
        return max(1 - self.low, self.high - 1)


def sizes_of_looks(n_examples: int) -> list[int]:
    """The last look has every example, and none that is nearly as large comes before it."""
    sizes = [FIRST_LOOK]
    while 1.5 * sizes[-1] <= n_examples:
        sizes.append(2 * sizes[-1])
    return [*sizes[:-1], n_examples]


def interval_at_look(values: Values, n_looks: int) -> Interval:
    """Return the interval of a circuit's F."""
    return ratio_at_look(values, values.circuit - values.corrupt, values.clean - values.corrupt, n_looks)


def ratio_at_look(values: Values, top: Floats, bottom: Floats, n_looks: int) -> Interval:
    """Return Fieller's interval, widened as if one more example had missed the others by a whole unit.

    A small sample often lacks the rare examples on which a circuit fails, and then seems far too sure.
    """
    estimate, n = values.ratio(top, bottom, LEVEL / n_looks), len(values.rows)
    if not math.isfinite(estimate.low):
        return Interval()
    unseen = t_point(n - 1, LEVEL / n_looks) / math.sqrt(n * (n - 1))
    down, up = (math.hypot(end - estimate.value, unseen) for end in (estimate.low, estimate.high))
    return Interval(estimate.value - down, estimate.value + up)


def sides(intervals: Sequence[Interval], threshold: float) -> list[str]:
    return [ABOVE if x.low > threshold else BELOW if x.high < threshold else UNDECIDED for x in intervals]


def among_best(intervals: Sequence[Interval], n_best: int) -> list[str]:
    """A circuit is out once `n_best` others are surely nearer to 1."""
    bar = sorted(x.furthest for x in intervals)[n_best - 1] if len(intervals) > n_best else math.inf
    return [OUT if x.nearest > bar else UNDECIDED for x in intervals]
