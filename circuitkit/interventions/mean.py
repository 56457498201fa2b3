"""Mean ablation, over all tokens."""

from circuitkit.interventions.intervention import Intervention

MEAN = Intervention(
    name="mean",
    rank=2,
    phrase="its mean over all tokens",
    brief="replaced by its overall mean",
    colour="#cc79a7",
    is_ablation=True,
    replace=lambda sources: sources.means(positional=False),
    key=lambda options: [options.means, options.groups],
    rows_apart=True,
    means=True,
)
