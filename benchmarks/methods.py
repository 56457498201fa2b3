"""Held-out KL and F against size for the gradients, the mask and ACDC, and MIB's areas.

It writes docs/reference/methods.png. With `--keep`, parts can run one at a time, and a later run reads their
stores.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import gpt2
from benchmarks.command import Cost, circuitkit, run_study, write_study
from benchmarks.measure import print_machine, print_table
from circuitkit import Store

SIZES = [50, 100, 200, 385, 1000, 2000]
MODELS = {
    "ioi": gpt2.MODEL,
    "greater-than": gpt2.MODEL,
    "subject-verb": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# ACDC's, in KL. The last task's corrupt run is about a tenth as far from the model as the others'.
THRESHOLDS = {"ioi": (0.03, 0.01), "greater-than": (0.01, 0.003), "subject-verb": (0.003, 0.001)}
PARTS = [*MODELS, "seed-1", "seed-2", "mib"]


class Way(NamedTuple):
    method: str
    metric: str | None = None  # in place of the task's
    flags: Sequence[object] = ("--n-examples", 128)


WAYS = {
    "eap": Way("eap"),
    "relp": Way("relp"),
    "eap-ig": Way("eap-ig"),
    "eap-ig on kl": Way("eap-ig", "kl"),
    "mask": Way("mask", flags=()),
}
MIB_WAYS = {name: way for name, way in WAYS.items() if not way.metric} | {
    "mask on the metric": Way("mask", flags=("--n-examples", 1024, "--objective", "metric", "--steps", 400))
}
# A circuit's name ends in its size or, for ACDC, in its threshold's place in THRESHOLDS.
_POINTS = """
SELECT regexp_replace(circuit, '-[0-9]+$', '') AS way, n_edges, k.y_circuit,
    f.faithfulness, f.ci_low, f.ci_high
FROM (FROM scores WHERE metric = 'kl') k JOIN (FROM scores WHERE metric <> 'kl') f USING (circuit, n_edges)
ORDER BY way, regexp_extract(circuit, '[0-9]+$')::INT
"""
Points = dict[str, list[tuple[int, float, float, float, float]]]


def discover(folder: Path, study: dict[str, Any], name: str, way: Way) -> tuple[str, Cost]:
    """The scored graph's file, and what it cost when it was found."""
    stem = f"{study['task']}-{study['seed']}-{name.replace(' ', '-')}"
    graph, cost = folder / f"{stem}.json", folder / f"{stem}.cost"
    if not cost.exists():
        keys = study | {"task": {"name": study["task"], "metric": way.metric}}
        arguments = "discover", write_study(folder, stem, keys), "--method", way.method, "--out", graph
        cost.write_text(json.dumps(circuitkit(*arguments, *way.flags)))
    return str(graph), Cost(*json.loads(cost.read_text()))


def compare(
    folder: Path, task: str, seed: int, ways: dict[str, Way], thresholds: Sequence[float] = ()
) -> Points:
    """A gradient's circuits are grown from the logits, which suits it better than its top edges."""
    study = {"model": MODELS[task], "task": task, "seed": seed, "interventions": "patching"}
    found = {name: discover(folder, study, name, way) for name, way in ways.items()}
    entries = [
        {"path": path, "name": name, "edges": SIZES, "greedy": name != "mask"}
        for name, (path, _) in found.items()
    ]
    searched = [
        discover(folder, study, f"acdc {x}", Way("acdc", "kl", ("--n-examples", 16, "--threshold", x)))
        for x in thresholds
    ]
    entries += [{"path": path, "name": f"acdc-{number}"} for number, (path, _) in enumerate(searched)]
    keys = {"task": [task, {"name": task, "metric": "kl"}], "circuits": entries, "held_out": True}
    run_study(folder, store := f"{task}-{seed}", study | keys)
    rows = Store(folder / store).sql(_POINTS).fetchall()
    points = {name: [row[1:] for row in rows if row[0] == name] for name in [*ways, "acdc"]}
    cells = {name: [f"{kl:.3f}, {f:.2f}" for _, kl, f, *_ in own] for name, own in points.items()}
    table = ([name, *cost, *cells[name]] for name, (_, cost) in found.items())
    print_table(
        f"KL, F: {MODELS[task]} on {task}, seed {seed}", ["edges", "seconds", "peak MB", *SIZES], table
    )
    if searched:
        runs = zip(thresholds, searched, points["acdc"], strict=True)
        table = ([x, *cost, *point[:3]] for x, (_, cost), point in runs)
        print_table("acdc on kl", ["threshold", "seconds", "peak MB", "edges", "KL", "F"], table)
    return points


def areas(folder: Path) -> None:
    study = {"model": gpt2.MODEL, "task": "ioi-flipped", "seed": 0, "interventions": "patching"}
    entries = [
        {"path": discover(folder, study, name, way)[0], "name": name} for name, way in MIB_WAYS.items()
    ]
    run_study(
        folder, "mib", study | {"circuits": entries, "curves": True, "held_out": True, "n_examples": 128}
    )
    columns = ["circuit", "cpr", "cmd", "log_cpr", "log_cmd"]
    print_table(
        "ioi-flipped",
        columns,
        Store(folder / "mib").sql(f"SELECT {', '.join(columns)} FROM areas").fetchall(),
    )


def plot(by_task: dict[str, Points], path: Path) -> None:
    grid = (figure := Figure((10, 5.6), layout="constrained")).subplots(2, len(by_task), sharex=True)
    for (task, points), (top, bottom) in zip(by_task.items(), grid.T, strict=True):
        for (name, rows), marker in zip(points.items(), "vs^DoX", strict=True):
            sizes, divergences, scores, low, high = zip(*(row for row in rows if row[0]), strict=True)
            top.plot(sizes, divergences, marker=marker, markersize=4, label=name)
            [line] = bottom.plot(sizes, scores, marker=marker, markersize=4)
            bottom.fill_between(sizes, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        top.set(xscale="log", yscale="log", title=f"{MODELS[task].partition('/')[2]}\n{task}", ylabel="KL")
        top.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        top.yaxis.set_major_formatter("{x:g}")
        top.yaxis.set_minor_formatter("")
        bottom.set(xlabel="edges, after pruning", ylabel="F")
        for axes in (top, bottom):
            axes.grid(alpha=0.3)
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=len(points))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--keep", metavar="DIR", help="for the stores, so that a second run resumes")
    given, by_task = parser.parse_args(), {}
    print_machine()
    with nullcontext(given.keep) if given.keep else TemporaryDirectory() as name:
        (folder := Path(name).absolute()).mkdir(exist_ok=True)
        for part in given.parts:
            if part in MODELS:
                by_task[part] = compare(folder, part, 0, WAYS, THRESHOLDS[part])
            elif part == "mib":
                areas(folder)
            else:
                compare(folder, "ioi", int(part.removeprefix("seed-")), {"mask": WAYS["mask"]})
    if by_task.keys() == MODELS.keys():
        plot(by_task, Path(__file__).parents[1] / "docs/reference/methods.png")


if __name__ == "__main__":
    main()
