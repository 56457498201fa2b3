"""Resample ablation, as in causal scrubbing: each output is what it is on another prompt."""

from circuitkit.interventions.intervention import Intervention

RESAMPLE = Intervention(
    name="resample",
    rank=4,
    phrase="its value on another prompt of the same length, and the metric is averaged over several such "
    "prompts",
    brief="taken from other prompts",
    colour="#e69f00",
    is_ablation=True,
    replace=lambda sources: sources.corrupt_run(),
    key=lambda options: [options.means, options.groups, options.seed, options.draws],
    rows_apart=True,
    donors=True,
)
