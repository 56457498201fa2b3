"""Shrinking a given circuit: drop its edges, the cheapest first, while F stays at a target."""

import math
from collections.abc import Sequence

from circuitkit.discovery.method import Method, Option
from circuitkit.discovery.search import MEASURES, Goal, Rule
from circuitkit.errors import InputError
from circuitkit.sections import Text

GROWTH = 3
START = Option(Text, None, "CIRCUIT", "what shrink starts from: a file or a built-in name")


def _schedule(goal: Goal, sizes: Sequence[int]) -> Rule | None:
    """One sweep with no tolerance would spend all of the slack on the first edges that it met.

    So the tolerance grows from sweep to sweep. The last ones have none, and go on until no edge can go.
    """
    if (span := goal.clean - goal.corrupt) <= 0:
        raise InputError("the corrupt prompts score better than the clean ones. Check for swapped columns.")
    if goal.start < (floor := goal.corrupt + goal.amount * span):
        raise InputError(
            f"the circuit to shrink has F = {(goal.start - goal.corrupt) / span:.3f} on these prompts, under "
            f"the target of {goal.amount:g}. Start from a larger circuit, or lower `target`."
        )
    first = span / max(sizes[0], 1) / 2
    gradual = [t for n in range(16) if (t := first * GROWTH**n) < span / 10]
    if len(sizes) <= len(gradual):
        return Rule(gradual[len(sizes) - 1], floor)
    return None if len(sizes) > len(gradual) + 1 and sizes[-1] == sizes[-2] else Rule(math.inf, floor)


SHRINK = Method(
    "shrink", schedule=_schedule, goal="target", options={"start": START}, levels=("edge",), measures=MEASURES
)
