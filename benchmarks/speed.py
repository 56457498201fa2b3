"""The cost of a circuit in plain forwards, under each intervention, with the fixed cost and peak memory."""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from statistics import mean
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.marginal import costs, intervention
from benchmarks.measure import Work, best_of, print_machine, print_table, seconds
from benchmarks.scoring import score_circuits
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.circuit import Circuit, empty, full
from circuitkit.engine.baselines import score_baselines
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example

# The mean logit differences under patching that auto-circuit 1.0.1 gives for gpt2.TOP.
EXPECTED = (-0.4036, -0.3859, 0.4956, 1.9016, 2.7563, 3.2289)
TOLERANCE = 1e-3
# Without these, page faults double the peer's time.
PEER_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
PEER_ROUNDS, RANKINGS = 2, 5


def marginal(
    weights: Weights, examples: list[Example], circuits: dict[str, Circuit], unit: Work
) -> list[float]:
    """Returns the costs of gpt2.TOP under patching."""
    named = {name: circuits[name] for name in (*gpt2.TOP, "ioi-heads")} | {"full": full(weights.shape)}
    table = {
        how: costs(weights, examples, intervention(weights, examples, how), named, unit) for how in USUAL
    }
    print_table(
        "Plain forwards for one more circuit",
        ["intervention", *gpt2.TOP, "mean of the six", "ioi-heads", "full"],
        (
            [how, *(top := [cost[name] for name in gpt2.TOP]), mean(top), cost["ioi-heads"], cost["full"]]
            for how, cost in table.items()
        ),
    )
    return [table["patching"][name] for name in gpt2.TOP]


def fixed(weights: Weights, examples: list[Example], unit: Work) -> float:
    """Returns the unit in seconds."""
    works: dict[str, Work] = {
        "unit": unit,
        "baselines": partial(score_baselines, weights, examples, logit_diff),
        "means": partial(compute_means, weights, examples),
    }
    for name in USUAL:
        how = intervention(weights, examples, name)
        works[f"replacements, {name}"] = partial(
            score_circuits, weights, examples, [empty(weights.shape)], how, logit_diff
        )
    times = best_of(works)
    print_table(
        "Fixed costs",
        ["step", "seconds", "plain forwards"],
        ([name, time, time / times["unit"]] for name, time in times.items()),
    )
    return times["unit"]


def through_the_command(weights: Weights, examples: list[Example], unit_seconds: float) -> None:
    """Other circuits of the six sizes, each set from a ranking on other pairs."""
    graphs = (
        gpt2.scored_graph(weights, examples[start : start + 4]) for start in range(0, 4 * (RANKINGS + 1), 4)
    )
    circuits = [
        graph.top_n(size).fit(weights.shape, weights.d_model) for graph in graphs for size in gpt2.SIZES
    ]
    with TemporaryDirectory() as name:
        folder, runs = Path(name), {}
        for count in (len(gpt2.SIZES), len(circuits)):
            files = gpt2.write_circuits(folder / f"circuits-{count}", circuits[:count])
            study = gpt2.study(circuits=files, interventions="patching")
            runs[f"{count} other circuits, patching"] = run_study(folder, str(count), study)
        few, many = runs.values()
        runs["the workload, all interventions"] = run_study(folder, "workload", gpt2.study())
        runs["the same again"] = run_study(folder, "workload", gpt2.study())
    print_table(
        "circuitkit run", ["study", "seconds", "peak MB"], ([name, *cost] for name, cost in runs.items())
    )
    each = (many.seconds - few.seconds) / (RANKINGS * len(gpt2.SIZES))
    print(f"\nOne more circuit adds {each / unit_seconds:.3g} plain forwards to the command.")


def run_peer(
    python: str, examples: list[Example], top: list[Circuit], unit: Work
) -> tuple[list[float], list[list[float]]]:
    """Each circuit's cost and values. The peer takes turns with the unit, as our engine does."""
    command = [python, str(Path(__file__).with_name("peer.py"))]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | PEER_TUNING) as process:

        def ask(message: object) -> Any:
            assert process.stdout
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        tokens = ((one.clean, one.corrupt, one.correct + one.incorrect) for one in examples)
        ask(list(zip(*tokens, strict=True)))
        cost, values = [], []
        for circuit in top:
            turns = [(seconds(unit), *ask(circuit.edge_names())) for _ in range(PEER_ROUNDS)]
            units, times, found = zip(*turns, strict=True)
            cost.append(min(times) / min(units))
            values.append(found[0])
    return cost, values


def compare(
    ours: list[float], values: list[list[float]], peer: list[float], theirs: list[list[float]]
) -> None:
    rows = {"auto-circuit": [*peer, mean(peer)], "circuitkit": [*ours, mean(ours)]}
    rows["ratio"] = [a / b for a, b in zip(*rows.values(), strict=True)]
    print_table(
        "Plain forwards under patching",
        ["tool", *gpt2.TOP, "mean"],
        ([name, *row] for name, row in rows.items()),
    )
    gap = max(abs(a - b) for pair in zip(values, theirs, strict=True) for a, b in zip(*pair, strict=True))
    print(f"\nThe largest difference in one example's value is {gap:.1e}.")
    if not gap <= TOLERANCE:
        raise SystemExit("The two tools disagree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="the Python of a venv with auto-circuit")
    peer = parser.parse_args().peer
    print_machine()
    weights, examples, circuits = gpt2.load()
    top = [circuits[name] for name in gpt2.TOP]
    values = score_circuits(weights, examples, top, Replacer("patching"), logit_diff).tolist()
    print("Mean logit differences under patching:", *(f"{mean(row):.4f}" for row in values))
    if not all(
        abs(mean(row) - expected) <= TOLERANCE for row, expected in zip(values, EXPECTED, strict=True)
    ):
        raise SystemExit(f"They should be {EXPECTED}.")
    with gpt2.unit(examples) as unit:
        ours, unit_seconds = marginal(weights, examples, circuits, unit), fixed(weights, examples, unit)
        if peer:
            compare(ours, values, *run_peer(peer, examples, top, unit))
    through_the_command(weights, examples, unit_seconds)


if __name__ == "__main__":
    main()
