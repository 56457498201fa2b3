"""Mean ablation, with a mean for each position."""

from circuitkit.interventions.intervention import Intervention

MEAN_POSITIONAL = Intervention(
    name="mean-positional",
    rank=3,
    phrase="its mean at that token position",
    brief="replaced by its mean at each position",
    colour="#009e73",
    is_ablation=True,
    replace=lambda sources: sources.means(positional=True),
    key=lambda options: [options.means, options.groups, *["from the end"] * options.from_end],
    rows_apart=True,
    means=True,
    positional=True,
)
