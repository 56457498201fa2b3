"""What 1,000 circuits that each drop one part of a parent gain by sharing their common work."""

import random
from functools import partial
from statistics import mean

from benchmarks import gpt2
from benchmarks.marginal import costs
from benchmarks.measure import best_of, print_machine, print_table, seconds
from circuitkit.circuits.circuit import Circuit, full, of_edges
from circuitkit.circuits.derived import without
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import score_circuits
from circuitkit.metrics.functions import logit_diff

COUNT, N_EXAMPLES, SAMPLE = 1000, 16, 20


def without_each_edge(parent: Circuit) -> list[Circuit]:
    edges = [parent.shape.edge(name) for name in parent.edge_names()]
    dropped = random.Random(0).sample(edges, COUNT)
    return [of_edges(parent.shape, (edge for edge in edges if edge != one)) for one in sorted(dropped)]


def main() -> None:
    print_machine()
    weights, examples, circuits = gpt2.load(n_examples=N_EXAMPLES)
    shape = weights.shape
    sweeps = {
        "top-1624 without one edge": without_each_edge(circuits["top-1624"]),
        "the model without one head": [
            without(full(shape), head) for layer in range(shape.n_layers) for head in shape.heads(layer)
        ],
    }
    how, rows = Replacer("patching"), []
    with gpt2.unit(examples) as unit:
        for name, sweep in sweeps.items():
            sample = {str(i): circuit for i, circuit in enumerate(random.Random(0).sample(sweep, SAMPLE))}
            apart = mean(costs(weights, examples, how, sample, unit).values())
            together = seconds(partial(score_circuits, weights, examples, sweep, how, logit_diff))
            together /= len(sweep) * best_of({"unit": unit})["unit"]
            rows.append([name, len(sweep), apart, together, apart / together])
    print_table(
        f"Plain forwards a circuit, on {N_EXAMPLES} pairs",
        ["sweep", "circuits", "apart", "together", "gain"],
        rows,
    )


if __name__ == "__main__":
    main()
