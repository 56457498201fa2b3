"""The interventions: what replaces an output outside the circuit. Each file has an `Intervention`."""

from collections.abc import Iterable

from circuitkit.interventions.intervention import Intervention
from circuitkit.interventions.knockouts import KNOCKOUT_MEAN, KNOCKOUT_ZERO
from circuitkit.interventions.mean import MEAN
from circuitkit.interventions.mean_positional import MEAN_POSITIONAL
from circuitkit.interventions.patching import PATCHING
from circuitkit.interventions.splices import DENOISING, NOISING
from circuitkit.interventions.steering import steering
from circuitkit.interventions.zero import ZERO
from circuitkit.registry import records

__all__ = [
    "ABLATIONS",
    "DENOISING",
    "FOR_DIRECTIONS",
    "INTERVENTIONS",
    "KNOCKOUT_MEAN",
    "KNOCKOUT_ZERO",
    "MEAN",
    "MEAN_POSITIONAL",
    "NOISING",
    "PATCHING",
    "USUAL",
    "ZERO",
    "Intervention",
    "in_order",
    "is_splice",
    "order_of",
]


class _ByName(dict[str, Intervention]):
    """It lists the interventions that have a fixed name, and also knows steering at any strength."""

    def __missing__(self, name: str) -> Intervention:
        if found := steering(name):
            return found
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and steering(name) is not None)


_RECORDS = sorted(records(__name__, Intervention), key=lambda intervention: intervention.rank)
INTERVENTIONS = _ByName({intervention.name: intervention for intervention in _RECORDS})
ABLATIONS = [intervention.name for intervention in _RECORDS if intervention.is_ablation]
# What a study runs unless it says otherwise. Released studies rely on these four.
USUAL = (PATCHING.name, ZERO.name, MEAN.name, MEAN_POSITIONAL.name)
FOR_DIRECTIONS = (NOISING.name, KNOCKOUT_ZERO.name, KNOCKOUT_MEAN.name)


def is_splice(name: str) -> bool:
    return INTERVENTIONS[name].is_splice


def order_of(name: str) -> tuple[int, float]:
    return INTERVENTIONS[name].rank, INTERVENTIONS[name].strength or 0


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=order_of)
