"""The interventions: what replaces an output outside the circuit. Each file has an `Intervention`."""

from collections.abc import Iterable

from circuitkit.interventions.intervention import Intervention
from circuitkit.interventions.mean import MEAN
from circuitkit.interventions.mean_positional import MEAN_POSITIONAL
from circuitkit.interventions.patching import PATCHING
from circuitkit.interventions.splices import DENOISING, NOISING
from circuitkit.interventions.zero import ZERO
from circuitkit.registry import records

__all__ = [
    "ABLATIONS",
    "DENOISING",
    "INTERVENTIONS",
    "MEAN",
    "MEAN_POSITIONAL",
    "NOISING",
    "PATCHING",
    "SPLICES",
    "USUAL",
    "ZERO",
    "Intervention",
    "in_order",
]

_RECORDS = sorted(records(__name__, Intervention), key=lambda intervention: intervention.rank)
INTERVENTIONS = {intervention.name: intervention for intervention in _RECORDS}
ABLATIONS = [intervention.name for intervention in _RECORDS if intervention.is_ablation]
SPLICES = [intervention.name for intervention in _RECORDS if intervention.is_splice]
# What a study runs unless it says otherwise. Released studies rely on these four.
USUAL = (PATCHING.name, ZERO.name, MEAN.name, MEAN_POSITIONAL.name)


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=list(INTERVENTIONS).index)
