"""What circuits that each drop one part of a parent gain by sharing their common work."""

import random
from functools import partial
from statistics import mean

from benchmarks import gpt2
from benchmarks.marginal import costs
from benchmarks.measure import best_of, print_machine, print_table, seconds
from benchmarks.scoring import score_circuits
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.derived import without, without_edge
from circuitkit.engine.replacement import Replacer
from circuitkit.metrics.functions import logit_diff

COUNT, N_EXAMPLES, SAMPLE = 200, 16, 12


def without_each_edge(parent: Circuit) -> list[Circuit]:
    edges = parent.edge_list()
    dropped = set(random.Random(0).sample(edges, COUNT))
    return [without_edge(parent, *edge) for edge in edges if edge in dropped]


def main() -> None:
    print_machine()
    weights, examples, circuits = gpt2.load(n_examples=N_EXAMPLES)
    shape = weights.shape
    heads = [head for layer in range(shape.n_layers) for head in shape.heads(layer)]
    sweeps = {
        "top-1624 without one edge": (circuits["top-1624"], without_each_edge(circuits["top-1624"])),
        "the model without one head": (full(shape), [without(full(shape), head) for head in heads]),
    }
    how, rows = Replacer("patching"), []
    with gpt2.unit(examples) as unit:
        for name, (parent, sweep) in sweeps.items():
            sample = {str(i): circuit for i, circuit in enumerate(random.Random(0).sample(sweep, SAMPLE))}
            apart = mean(costs(weights, examples, how, sample, unit).values())
            score = partial(score_circuits, weights, examples, sweep, how, logit_diff)
            times = [seconds(score), seconds(partial(score, parent=parent))]
            all_units = len(sweep) * best_of({"unit": unit})["unit"]
            rows.append([name, len(sweep), apart, *(time / all_units for time in times)])
    print_table(
        f"Plain forwards a circuit, on {N_EXAMPLES} pairs",
        ["sweep", "circuits", "apart", "sharing outputs", "as trials"],
        rows,
    )


if __name__ == "__main__":
    main()
