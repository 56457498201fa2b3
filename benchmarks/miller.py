"""The IOI circuit as edges at positions, by the rule of Miller et al. 2024, beside auto-circuit's own."""

import argparse
import csv
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy

from benchmarks import gpt2
from benchmarks.measure import print_machine, print_table
from circuitkit import Graph, Store, data
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.names import stage_of
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import Scoring, Work
from circuitkit.engine.units.splitter import Splitter
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example
from circuitkit.steps.run import new_run

TOLERANCE, N_LAYERS = 1e-3, 12
INDICES = {"S1": 1, "S1+1": 2, "IO": 3, "S2": 9, "end": 13}  # in the workload's prompts that start with S1
# From which class of heads to which, and where each of the second's inputs reads the first.
LINKS = [
    ("input", "previous-token heads", "q@S1+1 k@S1 v@S1"),
    ("input", "duplicate-token heads", "q@S2 k@S1 v@S1"),
    ("input", "S-inhibition heads", "q@end"),
    ("previous-token heads", "induction heads", "k@S1+1 v@S1+1"),
    *((first, "S-inhibition heads", "k@S2 v@S2") for first in ("induction heads", "duplicate-token heads")),
    *(
        link
        for movers in ("main name movers", "backup name movers", "negative name movers")
        for link in (
            ("input", movers, "k@IO v@IO"),
            ("S-inhibition heads", movers, "q@end"),
            (movers, "logits", "@end"),
        )
    ),
]


def placed_edges() -> Iterator[str]:
    """A link may pass through any MLP between its two classes, at each position that it is read at."""
    groups = {
        name: set(nodes) for name, nodes in Graph.from_file(data.files("circuits")["ioi"]).groups.items()
    }
    groups |= {"main name movers": groups["name movers"] - groups["backup name movers"]}
    for first, second, inputs in LINKS:
        senders, receivers = (groups.get(name, {name}) for name in (first, second))
        layers = range(
            int(max(0, min(map(stage_of, senders)))), int(min(N_LAYERS, max(map(stage_of, receivers))))
        )
        mlps = {f"m{layer}" for layer in layers}
        for part, position in (text.split("@") for text in inputs.split()):
            for source in senders | mlps:
                for target in (node for node in receivers | mlps if stage_of(node) > stage_of(source)):
                    yield f"{source}->{target}{f'<{part}>' * target.startswith('a')}@{position}"


def write_prompts(path: Path) -> str:
    """auto-circuit takes one index for each name."""
    with (gpt2.FOLDER / "prompts.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["clean"].split()[1] == row["incorrect"].strip()]
    named = {f"pos_{name}": INDICES[name] for name in ("S1", "IO", "S2")}
    with path.open("w", newline="") as file:
        (writer := csv.DictWriter(file, [*rows[0], *named])).writeheader()
        writer.writerows(row | named for row in rows)
    return str(path)


def seconds_of(model: Network, examples: Sequence[Example], circuit: Circuit) -> float:
    """Time a circuit under patching, less the preparing of each batch."""
    work = Work(examples, [circuit], Replacer("patching"), Splitter(model, {}))
    marks = [(progress.n_done, time.perf_counter()) for progress in Scoring(model, logit_diff, work)]
    return sum(end - start for (_, start), (n_done, end) in pairwise(marks) if n_done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", metavar="PYTHON", required=True, help="the Python of a venv with auto-circuit"
    )
    peer, names = parser.parse_args().peer, set(placed_edges())
    print_machine()
    with TemporaryDirectory() as name:
        folder = Path(name)
        Graph(edges=names).to_json(folder / "placed.json")
        Graph(edges={edge.partition("@")[0] for edge in names}).to_json(folder / "whole.json")
        keys = {"task": write_prompts(folder / "prompts.csv"), "circuits": f"{folder}/*.json"}
        keys_of_means = {"interventions": ["patching", "mean-positional"], "mean": {"over": "corrupt"}}
        evaluate(new_run(gpt2.plan(folder / "results", **keys, **keys_of_means)), Submit(), quiet=True)
        query = """SELECT circuit, intervention, any_value(n_edges), any_value(n_tokens),
            any_value(faithfulness), list(e.y_circuit ORDER BY example)
        FROM scores JOIN examples e USING (circuit, intervention) GROUP BY ALL ORDER BY ALL"""
        ours = Store(folder / "results").sql(query).fetchall()
        weights, examples, circuits = gpt2.load(task=keys["task"], circuits=keys["circuits"])

    given = [[getattr(e, side) for e in examples] for side in ("clean", "corrupt")]
    answers, indices = [(*e.correct, *e.incorrect) for e in examples], {x: n + 1 for x, n in INDICES.items()}
    command = [peer, str(Path(__file__).with_name("peer_miller.py"))]
    sent = json.dumps([*given, answers, indices])
    theirs = json.loads(
        subprocess.run(command, input=sent, text=True, stdout=subprocess.PIPE, check=True).stdout
    )
    gaps = [float(abs(numpy.subtract(row[-1], theirs[row[0]][row[1]])).max()) for row in ours]
    header = ["circuit", "intervention", "edges", "tokens", "F", "largest difference"]
    print_table(
        f"On {len(examples)} pairs", header, ([*row[:-1], gap] for row, gap in zip(ours, gaps, strict=True))
    )
    if not max(gaps) <= TOLERANCE:
        raise SystemExit("auto-circuit's values are others.")

    turns = [[seconds_of(weights, examples, circuit) for circuit in circuits.values()] for _ in range(5)]
    print_table(
        "One more circuit, after the corrupt run",
        ["", "seconds"],
        zip(circuits, numpy.min(turns, 0), strict=True),
    )


if __name__ == "__main__":
    main()
