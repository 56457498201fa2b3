"""The cost of a trial in exact patching of every edge, beside that of one in auto-circuit's ACDC."""

import argparse
import json
import os
import subprocess
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks import gpt2
from benchmarks.measure import Work, best_of, print_machine, print_table, seconds
from benchmarks.speed import PEER_TUNING
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.circuit import full
from circuitkit.circuits.derived import without_edge
from circuitkit.engine.session import Session
from circuitkit.engine.warm import BatchCache
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example

N_EXAMPLES, SAMPLE = 50, 48


def exact_trials(weights: Weights, examples: list[Example], count: int) -> list[Work]:
    """Of evenly spaced edges, once the whole model has run."""
    whole, edges = full(weights.shape), list(weights.shape.all_edges())
    score = partial(Session(weights, logit_diff).score, examples, parent=whole, warm=BatchCache(4 << 30))
    score([whole])
    sample = [edges[(2 * n + 1) * len(edges) // (2 * count)] for n in range(count)]
    return [partial(score, [without_edge(whole, *edge)]) for edge in sample]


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

    def add(name: str, each: float, unit: Work) -> None:
        rows.append([name, each, each / best_of({"": unit})[""], each * n_edges / 60])

    with gpt2.unit(examples) as unit:
        add("exact, logit_diff", fmean(map(seconds, exact_trials(weights, examples, SAMPLE))), unit)
        if peer:
            add("auto-circuit's ACDC, kl", peer_trial(peer, examples), unit)
    print_table("A trial", ["search", "seconds", "plain forwards", "minutes for every edge"], rows)


if __name__ == "__main__":
    main()
