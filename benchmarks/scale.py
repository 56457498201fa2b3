"""A study of 10,000 circuits, a store of 10 million rows, and two workers against one process."""

import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy

from benchmarks import gpt2
from benchmarks.command import circuitkit, run_study
from benchmarks.measure import alone, best_of, print_machine, print_table, seconds
from benchmarks.synthetic import write_store
from circuitkit import Store
from circuitkit.circuits.circuit import Circuit, of_nodes
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import Shape
from circuitkit.stages import compute
from circuitkit.stages.run import Run

COUNT, HEADS = 10_000, 6


def small_circuits(count: int) -> list[Circuit]:
    shape, rng = Shape(12, 12), random.Random(0)
    heads = [head for layer in range(shape.n_layers) for head in shape.heads(layer)]
    return [of_nodes(shape, dict.fromkeys(rng.sample(heads, HEADS), EVERYWHERE)) for _ in range(count)]


def work_alone(store: Path, keys: dict[str, str]) -> float:
    """Seconds to load the model and do the study's jobs, with no planning, Prefect, record or report."""
    run = Run(gpt2.plan(store, **keys), quiet=True)
    return sum(seconds(partial(compute.compute, job)) for wave in run.waves() for job in wave.jobs)


def many_circuits(folder: Path) -> None:
    keys = {
        "circuits": gpt2.write_circuits(folder / "circuits", small_circuits(COUNT)),
        "interventions": "patching",
    }
    study = gpt2.study(**keys)
    costs = {
        "run": run_study(folder, "one", study),
        "run again": run_study(folder, "one", study),
        "report --html": circuitkit("report", "--store", folder / "one", "--html", folder / "report.html"),
        "run --workers 2": run_study(folder, "two", study, "--workers", 2),
    }
    title = f"{COUNT:,} circuits of {HEADS} heads"
    print_table(title, ["command", "seconds", "peak MB"], ([name, *cost] for name, cost in costs.items()))
    whole, work = costs["run"].seconds, alone(work_alone, folder / "bare", keys)
    print(f"\nThe jobs alone take {work:.0f} s, so all else is {1 - work / whole:.1%} of the run.")
    one, two = (
        Store(folder / name).sql("SELECT y_circuit FROM examples").fetchnumpy()["y_circuit"]
        for name in ("one", "two")
    )
    gap = abs(one - two).max()
    print(f"Two workers are {whole / costs['run --workers 2'].seconds:.2f} times as fast.")
    print(f"The largest difference in their {len(one):,} values is {gap:.1e}.")
    if not gap <= 1e-4:
        raise SystemExit("The workers disagree with the single process.")


def many_rows(store: Path) -> None:
    rng, shape = numpy.random.default_rng(0), (10_000, 1000)
    write_store(
        store,
        [{}] * shape[0],
        rng.normal(3, 1, shape[1]),
        rng.normal(0, 1, shape[1]),
        rng.normal(2, 1, shape),
    )
    [time] = best_of({"scores": lambda: Store(store).sql("FROM scores").fetchall()}).values()
    [(rows,)] = Store(store).sql("SELECT sum(n_examples) FROM scores").fetchall()
    print(f"\n`scores` over {rows:,} rows of made-up values takes {time:.2f} s.")


def main() -> None:
    print_machine()
    with TemporaryDirectory() as name:
        many_rows(Path(name, "rows"))
        many_circuits(Path(name))


if __name__ == "__main__":
    main()
