"""The settings with which a mask is trained. docs/reference/discovery.md says what they do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Schedule(NamedTuple):
    """A setting that goes from its first value to its last as training goes on."""

    first: float
    last: float


@dataclass(frozen=True)
class Recipe:
    """Scores start on the scale of the logarithm of a gate's worth."""

    n_steps: int  # unless the user says
    examples_a_step: int
    rate: float  # Adam's, which falls to 0
    haste: int  # a schedule's way left is the share of the steps left, to this power
    ramp: Schedule  # the span of scores, about the threshold, over which a gate opens
    noise: Schedule  # the scale of the logistic noise on each score
    reach: Schedule  # a gradient falls by e with each such way from the threshold
    computed_times: Schedule  # so many times k gates are computed,
    computed_more: Schedule  # and so many more
    curvature: Schedule  # the weight of the second derivative, in what a gate is worth
    spread: Schedule  # how far the logarithm of k strays from that of a size asked for

    def at(self, schedule: Schedule, share_left: float) -> float:
        return schedule.last + (schedule.first - schedule.last) * share_left**self.haste


EVERY_SIZE = Recipe(
    n_steps=1800,
    examples_a_step=4,
    rate=0.12,
    haste=2,
    ramp=Schedule(2.0, 0.7),
    noise=Schedule(0.15, 0.1),
    reach=Schedule(0.5, 0.35),
    computed_times=Schedule(2, 2),
    computed_more=Schedule(400, 400),
    curvature=Schedule(0, 0),
    spread=Schedule(0, 0),
)
GIVEN_SIZES = Recipe(
    n_steps=1200,
    examples_a_step=8,
    rate=0.22,
    haste=1,
    ramp=Schedule(4.0, 0.5),
    noise=Schedule(0.1, 0.05),
    reach=Schedule(1.2, 0.7),
    computed_times=Schedule(2.5, 1.3),
    computed_more=Schedule(400, 50),
    curvature=Schedule(0, 1.5),
    spread=Schedule(0.4, 0),
)


def recipe_for(sizes: Sequence[int]) -> Recipe:
    return GIVEN_SIZES if sizes else EVERY_SIZE
