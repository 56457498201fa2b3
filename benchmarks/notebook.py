"""The loop of edit and score in `Pipeline.score`, and the fixed cost of a circuit."""

import random
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.measure import best_of, print_machine, print_table, seconds
from circuitkit import Graph, Pipeline
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.derived import random_edges, without_edge
from circuitkit.circuits.shape import Shape

CALLS, MANY = 16, 3000


def warm_scores(parent: Circuit, store: str) -> dict[str, list[float]]:
    """The seconds of each call. None finds its values in the store."""
    pipe = Pipeline(gpt2.MODEL, str(gpt2.FOLDER / "prompts.csv"), output_dir=store, quiet=True)
    rng, shape = random.Random(0), parent.shape

    def timed(circuit: Circuit) -> float:
        return seconds(partial(pipe.score, Graph(edges=circuit.edge_names())))

    less = {(one := without_edge(parent, *edge)).key: one for edge in parent.edge_list()}
    edits = rng.sample(list(less.values()), 2 * CALLS)
    timed(parent)
    in_a_row = [timed(edit) for edit in edits[:CALLS]]
    small, apart = zip(
        *((timed(random_edges(shape, 2, rng)), timed(edit)) for edit in edits[CALLS:]), strict=True
    )
    return {
        "top-64 less an edge, after another such": in_a_row,
        "the same, after an unrelated circuit": list(apart),
        "two edges: planning and storing": list(small),
    }


def many_small(shape: Shape, folder: Path) -> None:
    rng = random.Random(0)
    times = []
    for count in (1, MANY):
        files = gpt2.write_circuits(
            folder / f"c{count}", [random_edges(shape, 12, rng) for _ in range(count)]
        )
        study = gpt2.study(circuits=files, interventions="patching", n_examples=3)
        times.append(run_study(folder, str(count), study).seconds)
    print_table(
        "Circuits of 12 edges on 3 prompts",
        ["seconds for one", f"for {MANY:,}", "ms for one more"],
        [[*times, 1000 * (times[1] - times[0]) / (MANY - 1)]],
    )


def main() -> None:
    print_machine()
    weights, examples, circuits = gpt2.load()
    with TemporaryDirectory() as folder, gpt2.unit(examples) as unit:
        times, one = warm_scores(circuits["top-64"], f"{folder}/store"), best_of({"": unit})[""]
        print_table(
            "`pipe.score`, warm, on 64 prompts",
            ["circuit", "median seconds", "median plain forwards", "most"],
            ([name, median(each), median(each) / one, max(each) / one] for name, each in times.items()),
        )
        many_small(weights.shape, Path(folder))


if __name__ == "__main__":
    main()
