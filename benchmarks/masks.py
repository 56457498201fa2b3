"""Masks for IOI: their time, and their KL on held-out pairs."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.measure import print_machine, print_table
from circuitkit import Store

N_EXAMPLES = 512
# Each is the mask's keys, and the model's.
WAYS: dict[str, tuple[dict[str, object], dict[str, object]]] = {
    "defaults": ({"edges": [385, 1000]}, {}),
    "quick": ({"edges": 385, "steps": 300}, {}),
    "bfloat16": ({"edges": 385, "steps": 300}, {"dtype": "bfloat16"}),
}
_KL = """SELECT circuit, avg(y_circuit), stddev(y_circuit) / sqrt(count(*))
FROM examples GROUP BY circuit ORDER BY 2 DESC"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seed", type=int, default=1, help="of the prompts and the training (default: 1)")
    given, rows = parser.parse_args(), []
    print_machine()
    study = {"task": {"name": "ioi", "metric": "kl"}, "interventions": "patching", "n_examples": N_EXAMPLES}
    with TemporaryDirectory() as folder:
        for name in given.ways:
            mask, model = WAYS[name]
            keys = {"model": {"name": gpt2.MODEL} | model, "circuits": {"discover": "mask"} | mask}
            cost = run_study(Path(folder), name, study | keys | {"seed": given.seed})
            rows += [[name, *cost, *row] for row in Store(Path(folder, name)).sql(_KL).fetchall()]
    header = ["", "seconds", "peak MB", "circuit", "KL", "standard error"]
    print_table(f"Seed {given.seed}, on {N_EXAMPLES} held-out pairs", header, rows)


if __name__ == "__main__":
    main()
