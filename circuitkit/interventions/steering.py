"""Steering: each part of the circuit gains a multiple of a vector. Each strength is an intervention."""

import math
from dataclasses import replace
from functools import lru_cache

from circuitkit.interventions.intervention import Intervention
from circuitkit.interventions.knockouts import KNOCKOUT_MEAN

STEER = "steer"


def steering_name(strength: float) -> str:
    return f"{STEER} {strength:z.12g}"


@lru_cache(maxsize=1024)
def steering(name: str) -> Intervention | None:
    """Return the intervention of a name such as `steer -0.5`, or None if it is not one in our spelling."""
    try:
        strength = float(name.removeprefix(f"{STEER} "))
    except ValueError:
        return None
    if not math.isfinite(strength) or name != steering_name(strength):
        return None
    phrase = f"itself plus {strength:g} times its vector"
    return replace(KNOCKOUT_MEAN, name=name, rank=10, phrase=phrase, colour="#00727a", strength=strength)
