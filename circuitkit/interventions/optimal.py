"""Optimal ablation (arXiv:2409.09951): constants that are trained for each circuit."""

from circuitkit.interventions.intervention import Intervention

STEPS, EXAMPLES_A_STEP, RATE, MOST_PROMPTS = 200, 4, 0.01, 256

OPTIMAL = Intervention(
    name="optimal",
    rank=5,
    phrase="a constant, trained for that circuit to minimise KL on prompts that are not scored",
    brief="replaced by trained constants",
    colour="#7f7f7f",
    is_ablation=True,
    replace=lambda sources: sources.constants(),
    key=lambda options: [options.unscored, options.seed, STEPS, EXAMPLES_A_STEP, RATE],
    trained=True,
)
