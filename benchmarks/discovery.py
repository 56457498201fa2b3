"""The cost and memory of one gradient step for all edges, and EAP-IG's agreement with the workload."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpt2
from benchmarks.measure import alone, best_of, peak_mb, print_machine, print_table
from circuitkit.api.graph import Graph
from circuitkit.circuits.catalog import Catalog
from circuitkit.discovery.methods.eap import EAP
from circuitkit.engine.attribution import part_scores
from circuitkit.metrics.functions import logit_diff


def peak_of_a_step(times: int) -> tuple[int, float]:
    with TemporaryDirectory() as folder:
        weights, examples, _ = gpt2.load(task=gpt2.write_prompts(Path(folder, "prompts.csv"), times))
    for start in range(0, len(examples), EAP.examples_a_part):
        part_scores(
            weights,
            examples[start : start + EAP.examples_a_part],
            logit_diff,
            [1],
            Catalog(weights.shape, "edge"),
        )
    return len(examples), peak_mb()


def main() -> None:
    print_machine()
    print_table("One step", ["examples", "peak MB"], [alone(peak_of_a_step, times) for times in (1, 10)])
    weights, examples, _ = gpt2.load()
    with gpt2.unit(examples) as unit:
        step = partial(part_scores, weights, examples, logit_diff, [1], Catalog(weights.shape, "edge"))
        times = best_of(
            {"unit": unit, "eap": step, "eap-ig, 5 steps": partial(gpt2.scored_graph, weights, examples)},
            rounds=2,
        )
    one = times.pop("unit")
    title = f"Scoring all {weights.shape.n_edges:,} edges"
    print_table(title, ["method", "plain forwards"], ([name, time / one] for name, time in times.items()))
    theirs = set(Graph.from_file(gpt2.FOLDER / "circuits/top-324.json").edges or ())
    shared = theirs.intersection(gpt2.scored_graph(weights, examples[:32]).ranked()[:324])
    print(f"\nOn the first 32 pairs, our best 324 edges include {len(shared)} of top-324's {len(theirs)}.")


if __name__ == "__main__":
    main()
