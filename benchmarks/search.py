"""The cost of a trial: in ACDC on GPT-2, beside auto-circuit's, and in exact patching of every edge."""

import argparse
import json
import os
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpt2
from benchmarks.command import circuitkit, write_study
from benchmarks.measure import Work, best_of, print_machine, print_table, seconds
from benchmarks.speed import PEER_TUNING
from circuitkit import Graph
from circuitkit.circuits.circuit import full
from circuitkit.circuits.derived import without_edge
from circuitkit.engine.session import Session
from circuitkit.engine.warm import Warm
from circuitkit.engine.weights import Weights
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example

N_EXAMPLES, THRESHOLD, SAMPLE = 50, 0.0575, 48


def acdc() -> tuple[float, int]:
    """The whole command's seconds, and its trials."""
    with TemporaryDirectory() as name:
        task = {"path": str(gpt2.FOLDER / "prompts.csv"), "metric": "kl"}
        study, out = write_study(Path(name), "acdc", gpt2.study(task=task)), Path(name, "found.json")
        flags = ("--method", "acdc", "--threshold", THRESHOLD, "--n-examples", N_EXAMPLES, "--out", out)
        cost, found = circuitkit("discover", study, *flags), Graph.from_file(out)
    print_table(
        f"ACDC with kl, {N_EXAMPLES} prompts and threshold {THRESHOLD}",
        ["seconds", "peak MB", "trials", "edges kept", "nodes"],
        [[*cost, len(found.scores), len(found.edges or ()), " ".join(sorted(found.node_names))]],
    )
    return cost.seconds, len(found.scores)


def exact(weights: Weights, examples: list[Example]) -> float:
    """The seconds of a trial, over evenly spaced edges."""
    whole, edges = full(weights.shape), list(weights.shape.all_edges())
    score = partial(Session(weights, logit_diff).score, examples, parent=whole, warm=Warm(4 << 30))
    score([whole])
    sample = [without_edge(whole, *edges[(2 * n + 1) * len(edges) // (2 * SAMPLE)]) for n in range(SAMPLE)]
    return sum(seconds(partial(score, [trial])) for trial in sample) / SAMPLE


def peer_trial(python: str, examples: list[Example]) -> float:
    command = [python, str(Path(__file__).with_name("peer_acdc.py"))]
    tokens = json.dumps([[e.clean for e in examples], [e.corrupt for e in examples]])
    return float(subprocess.check_output(command, input=tokens, text=True, env=os.environ | PEER_TUNING))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="the Python of a venv with auto-circuit")
    peer = parser.parse_args().peer
    print_machine()
    weights, examples, _ = gpt2.load(n_examples=N_EXAMPLES)
    n_edges, rows = weights.shape.n_edges, []

    def add(name: str, each: float, n_trials: int, unit: Work) -> None:
        rows.append([name, each, each / best_of({"": unit})[""], n_trials, each * n_trials / 60])

    with gpt2.unit(examples) as unit:
        total, n_trials = acdc()
        add("acdc, kl, start-up included", total / n_trials, n_trials, unit)
        add("exact, logit_diff", exact(weights, examples), n_edges, unit)
        if peer:
            add("auto-circuit's ACDC, kl", peer_trial(peer, examples), n_edges, unit)
    print_table("A trial", ["search", "seconds", "plain forwards", "trials", "minutes for all"], rows)


if __name__ == "__main__":
    main()
