"""Zero ablation."""

from circuitkit.interventions.intervention import Intervention

ZERO = Intervention(
    name="zero",
    rank=1,
    phrase="zero",
    brief="set to zero",
    colour="#d55e00",
    is_ablation=True,
    replace=lambda sources: sources.zeros(),
    key=lambda options: options.process_weights,
    rows_apart=True,
)
