"""Scoring a job's circuits, and storing the values often enough that a crash loses little."""

import json
import time
from collections import defaultdict
from typing import Any

import numpy
import pyarrow
from pyarrow import parquet
from safetensors import safe_open

from circuitkit.engine.means import Means
from circuitkit.engine.replacement import Intervention
from circuitkit.engine.scoring import score_circuits
from circuitkit.engine.weights import Weights
from circuitkit.metrics.custom import metric_function
from circuitkit.stages.jobs import Scores
from circuitkit.stages.progress import Advance
from circuitkit.store import schemas
from circuitkit.store.results import stored_blocks, write_results

SAVE_SECONDS = 25.0


def score(weights: Weights, job: Scores, advance: Advance) -> None:
    context = job.context
    intervention = Intervention(job.intervention, _load_means(weights, job), context.process_weights)
    metric, output = metric_function(context.metric), _Output(job)
    # A GPU needs every block at once to be busy; a CPU is as fast on one.
    for numbers in [list(job.blocks)] if weights.device.type == "cuda" else [[n] for n in job.blocks]:
        examples = [job.examples[i] for number in numbers for i in job.blocks[number]]
        stored = stored_blocks(context.folder)  # a first attempt, or another run, may have done some
        keys = [key for key in job.circuits if not stored.get(key, set()).issuperset(numbers)]
        advance((len(job.circuits) - len(keys)) * len(examples))
        while keys:
            circuits = [job.circuits[key] for key in keys]
            values = score_circuits(
                weights,
                examples,
                circuits,
                intervention,
                metric,
                context.budget,
                advance,
                output.seconds_left(),
            )
            output.add(keys[: len(values)], numbers, values.double().numpy())
            keys = keys[len(values) :]
            if output.seconds_left() < SAVE_SECONDS / 3:
                output.save()
    output.save()


def _load_means(weights: Weights, job: Scores) -> Means | None:
    if job.means is None:
        return None
    with safe_open(job.context.folder.path("cache/means", job.means), "pt") as file:
        return Means(file.get_tensor("table").to(weights.device), json.loads(file.metadata()["groups"]))


class _Output:
    def __init__(self, job: Scores) -> None:
        self._job, self._since = job, time.monotonic()
        paths = (job.context.folder.path("baselines", key) for key in job.baselines)
        baselines = pyarrow.concat_tables(parquet.ParquetFile(path).read() for path in paths)
        place = {row: number for number, row in enumerate(baselines["example"].to_pylist())}
        blocks = pyarrow.array([number for number, span in job.blocks.items() for _ in span], pyarrow.int32())
        self._examples = baselines.take([place[e.row] for e in job.examples]).add_column(0, "block", blocks)
        self._tables: list[Any] = []
        self._blocks: dict[str, set[int]] = defaultdict(set)

    def seconds_left(self) -> float:
        return SAVE_SECONDS - (time.monotonic() - self._since)

    def add(self, keys: list[str], numbers: list[int], values: Any) -> None:
        """`values` is [key, example of these blocks]."""
        places = [i for number in numbers for i in self._job.blocks[number]]
        repeated = self._examples.take(numpy.tile(places, len(keys)))
        columns = [pyarrow.array(keys).take(numpy.arange(len(keys)).repeat(len(places))), *repeated.columns]
        self._tables.append(pyarrow.table([*columns, values.ravel()], schema=schemas.RESULTS))
        for key in keys:
            self._blocks[key].update(numbers)

    def save(self) -> None:
        if self._tables:
            write_results(self._job.context.folder, pyarrow.concat_tables(self._tables), self._blocks)
        self._tables.clear()
        self._blocks.clear()
        self._since = time.monotonic()
