"""bfloat16 against float32: the gain in speed, and the error in F."""

from statistics import mean

from torch import Tensor

from benchmarks import gpt2
from benchmarks.marginal import costs, intervention
from benchmarks.measure import print_machine, print_table
from benchmarks.scoring import score_circuits
from circuitkit.engine.baselines import score_baselines
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff

NAMES = [*gpt2.TOP, "ioi-heads"]


def measure(dtype: str) -> tuple[list[float], dict[str, Tensor]]:
    """Each circuit's cost under patching, and its F under each intervention."""
    weights, examples, circuits = gpt2.load(dtype)
    chosen, scores = {name: circuits[name] for name in NAMES}, {}
    clean, corrupt = score_baselines(weights, examples, logit_diff).mean(1)
    for name in USUAL:
        how = intervention(weights, examples, name)
        values = score_circuits(weights, examples, list(chosen.values()), how, logit_diff)
        scores[name] = (values.mean(1) - corrupt) / (clean - corrupt)
    with gpt2.unit(examples) as unit:
        cost = costs(weights, examples, intervention(weights, examples, "patching"), chosen, unit)
    top = [cost[name] for name in gpt2.TOP]
    return [*top, mean(top)], scores


def main() -> None:
    print_machine()
    (slow, exact), (fast, rounded) = measure("float32"), measure("bfloat16")
    gains = [a / b for a, b in zip(slow, fast, strict=True)]
    rows = [["float32", *slow], ["bfloat16", *fast], ["gain", *gains]]
    print_table("Plain forwards a circuit under patching", ["dtype", *gpt2.TOP, "mean"], rows)
    errors = {name: (exact[name] - rounded[name]).abs() for name in USUAL}
    print_table(
        f"Absolute error in F over {len(NAMES)} circuits",
        ["intervention", "mean", "largest"],
        ([name, float(error.mean()), float(error.max())] for name, error in errors.items()),
    )


if __name__ == "__main__":
    main()
