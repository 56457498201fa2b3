"""A study of 10,000 circuits, and a store of 10 million rows."""

import io
import random
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy

from benchmarks import gpt2
from benchmarks.command import Cost, circuitkit, run_study, write_study
from benchmarks.measure import alone, best_of, peak_mb, print_machine, print_table, seconds
from benchmarks.synthetic import write_store
from circuitkit import Store
from circuitkit.circuits.circuit import Circuit, of_nodes
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import Shape
from circuitkit.cli import main as cli
from circuitkit.flows import launch
from circuitkit.flows.executor import load_first_model
from circuitkit.steps.job import Job

COUNT, HEADS, N_EXAMPLES = 10_000, 6, 16


def small_circuits(count: int) -> list[Circuit]:
    shape, rng = Shape(12, 12), random.Random(0)
    heads = [head for layer in range(shape.n_layers) for head in shape.heads(layer)]
    return [of_nodes(shape, dict.fromkeys(rng.sample(heads, HEADS), EVERYWHERE)) for _ in range(count)]


def first_run(study: Path) -> tuple[Cost, float]:
    """The command's cost, and its seconds in loading the model and in jobs, which leaves orchestration."""
    spent = []

    def timed(function: Callable[..., object], *arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    def command() -> None:
        if status := cli.main(["run", str(study)]):
            raise SystemExit(status)

    perform = Job.perform
    with (
        mock.patch.object(Job, "perform", lambda job: timed(perform, job)),
        mock.patch.object(launch, "load_first_model", partial(timed, load_first_model)),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        return Cost(seconds(command), peak_mb()), sum(spent)


def many_circuits(folder: Path) -> None:
    files = gpt2.write_circuits(folder / "circuits", small_circuits(COUNT))
    study = gpt2.study(circuits=files, interventions="patching", n_examples=N_EXAMPLES)
    whole, work = alone(first_run, write_study(folder, "one", study))
    costs = {
        "run": whole,
        "run again": run_study(folder, "one", study),
        "report --html": circuitkit("report", "--store", folder / "one", "--html", folder / "report.html"),
    }
    title = f"{COUNT:,} circuits of {HEADS} heads, on {N_EXAMPLES} pairs"
    print_table(title, ["command", "seconds", "peak MB"], ([name, *cost] for name, cost in costs.items()))
    print(f"\nOrchestration, all but loading and jobs, is {1 - work / whole.seconds:.1%} of the run.")


def many_rows(store: Path) -> None:
    rng, shape = numpy.random.default_rng(0), (10_000, 1000)
    write_store(
        store,
        [{}] * shape[0],
        rng.normal(3, 1, shape[1]),
        rng.normal(0, 1, shape[1]),
        rng.normal(2, 1, shape),
    )
    [best] = best_of({"scores": lambda: Store(store).sql("FROM scores").fetchall()}).values()
    [(rows,)] = Store(store).sql("SELECT sum(n_examples) FROM scores").fetchall()
    print(f"\n`scores` over {rows:,} rows of made-up values takes {best:.2f} s.")


def main() -> None:
    print_machine()
    with TemporaryDirectory() as name:
        many_rows(Path(name, "rows"))
        many_circuits(Path(name))


if __name__ == "__main__":
    main()
