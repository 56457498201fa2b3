"""The two knockouts, which take the circuit out of the model and leave the rest running."""

from dataclasses import replace

from circuitkit.interventions.mean import MEAN
from circuitkit.interventions.zero import ZERO

KNOCKOUT_ZERO = replace(
    ZERO, name="knockout-zero", rank=8, colour="#a03a00", is_ablation=False, is_splice=True
)
KNOCKOUT_MEAN = replace(
    MEAN, name="knockout-mean", rank=9, colour="#8f3f6b", is_ablation=False, is_splice=True
)
