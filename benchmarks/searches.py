"""F against size on held-out prompts, for the searches beside the gradients. It writes `searches.png`."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure

from benchmarks import gpt2
from benchmarks.command import run_study
from benchmarks.measure import print_machine, print_table
from circuitkit import Store

SIZES = [25, 50, 100, 200, 400, 800, 1600, 3200, 6400]
METHODS: dict[str, list[dict[str, Any]]] = {
    "EAP": [{"discover": "eap", "edges": SIZES}],
    "EAP-IG": [{"discover": "eap-ig", "edges": SIZES}],
    "shrunk EAP-IG": [
        {"discover": "eap-ig", "target": 0.6, "name": "start"},
        {"discover": "shrink", "start": "start-target-0.6", "target": 0.6},
        {"discover": "shrink", "start": "shrink-target-0.6", "target": [0.45, 0.3]},
    ],
    "ACDC": [{"discover": "acdc", "threshold": [0.2, 0.1]}],
    "exact": [{"discover": "exact", "edges": SIZES}],
    "EAP-IG, found on 32 and scored on 32": [{"discover": "eap-ig", "edges": SIZES, "n_examples": 32}],
}
_POINTS = """SELECT n_edges, faithfulness, ci_low, ci_high FROM scores
WHERE circuit NOT LIKE 'start-%' AND n_edges > 0 ORDER BY n_edges"""


def plot(points: dict[str, list[Any]], n_examples: int, path: Path) -> None:
    axes = (figure := Figure((6.4, 4), layout="constrained")).subplots()
    for (name, rows), marker in zip(points.items(), "ovs^D.", strict=True):
        sizes, scores, low, high = zip(*rows, strict=True)
        [line] = axes.plot(sizes, scores, marker=marker, markersize=4, label=name)
        axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    title = f"GPT-2 small on IOI: found on {n_examples} pairs, scored on the other {64 - n_examples}"
    axes.set(xscale="log", xlabel="edges, after pruning", ylabel="F under patching", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-examples", type=int, default=8, help="for discovery (default: 8)")
    parser.add_argument("--keep", metavar="DIR", help="for the stores, so that a second run resumes")
    given, points, rows = parser.parse_args(), {}, []
    n_examples, keep = given.n_examples, given.keep
    print_machine()
    with nullcontext(keep) if keep else TemporaryDirectory() as folder:
        for number, (name, entries) in enumerate(METHODS.items()):
            study = gpt2.study(circuits=entries, interventions="patching", split={"n_examples": n_examples})
            cost = run_study(Path(folder), str(number), study)
            points[name] = Store(Path(folder, str(number))).sql(_POINTS).fetchall()
            rows.append([name, *cost, ", ".join(f"{size}: {score:.2f}" for size, score, *_ in points[name])])
            print(*rows[-1], flush=True)
    print_table("`circuitkit run`", ["method", "seconds", "peak MB", "edges: F"], rows)
    plot(points, n_examples, Path(__file__).parents[1] / "docs/reference/searches.png")


if __name__ == "__main__":
    main()
