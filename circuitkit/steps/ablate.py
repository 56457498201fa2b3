"""Scoring circuits under an intervention, and storing the values often enough that a crash loses little."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy
import pyarrow

from circuitkit.circuits.circuit import Circuit
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.steps.job import SAVE_SECONDS, Job
from circuitkit.steps.run import Run
from circuitkit.store import results, schemas
from circuitkit.store.folder import Folder
from circuitkit.study.models import Model

# A job is large enough to make orchestration cheap, and small enough to compile and hold at once.
MAX_CIRCUITS, MAX_NODES, MAX_BLOCKS = 1000, 16_000, 16


@dataclass(frozen=True)
class Ablate(Job):
    """Its `name` is the intervention's."""

    step = "ablate"
    circuits: dict[str, Circuit]  # by the key of the result
    blocks: dict[int, list[Example]]
    baselines: dict[int, tuple[float, float]]  # by row
    means: str | None

    def do(self, folder: Folder) -> Any:
        session, output = self.session(), _Output(self, folder)
        means = folder.read_array("cache/means", self.means) if self.means else None
        replacer = session.replacer(
            self.name, means and (means[0], means[1]["groups"]), self.context.process_weights
        )
        saved = results.Stored(results.written_by(folder, "results", self.writer)).blocks
        # A GPU needs every block at once to be busy; a CPU is as fast on one.
        for numbers in [list(self.blocks)] if session.on_gpu else [[number] for number in self.blocks]:
            examples = [example for number in numbers for example in self.blocks[number]]
            keys = [key for key in self.circuits if not saved[key].issuperset(numbers)]
            advance((len(self.circuits) - len(keys)) * len(examples))
            while keys:
                circuits = [self.circuits[key] for key in keys]
                values = session.score(examples, circuits, replacer, advance, output.seconds_left())
                output.add(keys[: len(values)], numbers, values)
                keys = keys[len(values) :]
        output.save()
        return session


class _Output:
    def __init__(self, job: Ablate, folder: Folder) -> None:
        self._job, self._folder, self._since = job, folder, time.monotonic()
        self._tables: list[Any] = []
        self._blocks: dict[str, set[int]] = defaultdict(set)

    def seconds_left(self) -> float:
        return SAVE_SECONDS - (time.monotonic() - self._since)

    def add(self, keys: list[str], numbers: list[int], values: Any) -> None:
        """`values` is [key, example of these blocks]."""
        rows = [(n, e.row, *self._job.baselines[e.row]) for n in numbers for e in self._job.blocks[n]]
        repeated = (numpy.tile(column, len(keys)) for column in zip(*rows, strict=True))
        names = pyarrow.array(keys).take(numpy.arange(len(keys)).repeat(len(rows)))
        self._tables.append(
            pyarrow.table([names, *repeated, values.ravel()], schema=schemas.TABLES["results"])
        )
        for key in keys:
            self._blocks[key].update(numbers)
        if self.seconds_left() < SAVE_SECONDS / 3:
            self.save()

    def save(self) -> None:
        if self._tables:
            results.write_results(
                self._folder, pyarrow.concat_tables(self._tables), self._blocks, self._job.writer
            )
        self._tables, self._blocks, self._since = [], defaultdict(set), time.monotonic()


def jobs(run: Run, model: Model) -> Iterator[Ablate]:
    """Circuits stay in order, since neighbours share work. Those whose inputs failed are left out."""
    for (setting, name), lacking in run.lacking(model).items():
        context, blocks = run.context(model, setting.task), setting.blocks(name)
        means = setting.keys.means if INTERVENTIONS[name].means else None
        if not lacking:
            yield Ablate(context, name, "", 0, {}, {}, {}, None)
        elif (stored := run.baselines(setting)) and (means is None or run.has("cache/means", means)):
            alike: dict[tuple[int, ...], dict[str, Circuit]] = defaultdict(dict)
            for one in lacking:
                alike[run.stored.lacking(one.key, len(blocks))][one.key] = one.variant.circuit
            for numbers, circuits in alike.items():
                for chosen, part in _shares(numbers, circuits, run.n_workers):
                    rows = [example.row for number in chosen for example in blocks[number]]
                    baselines = {row: (stored[row]["y_clean"], stored[row]["y_corrupt"]) for row in rows}
                    work = (part, {number: blocks[number] for number in chosen}, baselines, means)
                    yield Ablate(context, name, digest([*part], chosen), len(part) * len(rows), *work)


def _shares(
    blocks: tuple[int, ...], circuits: dict[str, Circuit], n_workers: int
) -> Iterator[tuple[tuple[int, ...], dict[str, Circuit]]]:
    """Of about equal cost.

    Workers split the examples first: with the circuits, each repeats the replacement run.
    """
    step = min(MAX_BLOCKS, math.ceil(len(blocks) / n_workers))
    fewest = math.ceil(n_workers / math.ceil(len(blocks) / step))
    costs = [max(circuit.n_nodes, MAX_NODES / MAX_CIRCUITS) for circuit in circuits.values()]
    total = sum(costs)
    n_parts = math.ceil(total / MAX_NODES / fewest) * fewest
    parts: dict[int, dict[str, Circuit]] = defaultdict(dict)
    for (key, circuit), cost, end in zip(circuits.items(), costs, accumulate(costs), strict=True):
        parts[int((end - cost / 2) / total * n_parts)][key] = circuit
    return ((blocks[i : i + step], part) for i in range(0, len(blocks), step) for part in parts.values())
