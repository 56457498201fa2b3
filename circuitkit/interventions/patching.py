"""Patching: each output is what it is on the example's corrupt prompt."""

from circuitkit.interventions.intervention import Intervention

PATCHING = Intervention(
    name="patching",
    rank=0,
    phrase="its value on the paired corrupt prompt",
    brief="patched from the corrupt prompts",
    colour="#0072b2",
    is_ablation=False,
    replace=lambda sources: sources.corrupt_run(),
    key=lambda options: None,
    rows_apart=True,
    paired=True,
)
