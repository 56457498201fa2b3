"""Finding a result's values among those of the same circuit on other rows, as when a task has grown."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy

from circuitkit.circuits.positions import Position
from circuitkit.engine import Floats
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.store.schemas import BLOCK
from circuitkit.study.keys import Keys, RowFacts
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import WantedResult

ROUNDING = 1e-3  # of the largest baseline: more than other batches or devices change in float32


class EarlierResult(NamedTuple):
    """This says where a result's circuit has been scored before."""

    inputs: int  # which of the earlier inputs
    key: str  # of the result on them


class ReusableResult(NamedTuple):
    result: WantedResult
    sources: list[EarlierResult]


class Overlap(NamedTuple):
    """This is what a setting has in common with some earlier inputs."""

    rows: dict[int, int]  # our row -> the one that must have the same value there
    n_blocks: int  # that a whole result has there


@dataclass(frozen=True)
class Reuse:
    """Stored values for some of a job's rows, for each of its results."""

    files: list[str]  # where they were when the job was planned
    keys: dict[str, str]  # the result -> the stored one
    rows: dict[int, int]  # the row -> its row there


def _prefix(setting: Setting) -> str:
    """It begins the name of each file of inputs for this model and metric."""
    return digest(setting.model.key, setting.task.metric.key)[:16]


def keep_inputs(folder: Folder, setting: Setting) -> str:
    """Store what a later run needs to work out this setting's keys. Returns `kind/key`."""
    keys = setting.keys
    content = {"examples": keys.examples, "means": keys.means, "rows": keys.rows, "from_end": keys.from_end}
    if not folder.has("inputs", key := _prefix(setting) + digest(content)[:16]):
        folder.write_json("inputs", key, content)
    return f"inputs/{key}"


class EarlierRows:
    """The rows that a setting's model and metric have been run on before."""

    def __init__(self, folder: Folder, stored: results.Stored, setting: Setting) -> None:
        self._folder, self._stored, self._setting = folder, stored, setting
        self._overlap = cache(self._find_overlap)

    @cached_property
    def _inputs(self) -> list[Keys]:
        """Return the earlier inputs that have any of its examples."""
        ours, prefix = self._setting.keys, _prefix(self._setting)
        examples, inputs = {row.key for row in ours.rows}, []
        names = [name for name in self._folder.entries("inputs") if name.startswith(prefix)]
        for name in self._folder.survey("inputs", names):
            stored = self._folder.read_json("inputs", name)
            rows = [RowFacts(*row) for row in stored["rows"]]
            keys = replace(ours, examples=stored["examples"], means=stored["means"], rows=rows)
            keys = replace(keys, from_end=stored.get("from_end", False))
            if keys != ours and any(row.key in examples for row in rows):
                inputs.append(keys)
        return inputs

    def sources(self, result: WantedResult) -> list[EarlierResult]:
        """List the earlier results, the latest generation first, and then those with the most rows.

        None if it is computed afresh.
        """
        if "@" in result.key or not INTERVENTIONS[result.intervention].rows_apart:
            return []
        whole: dict[EarlierResult, Overlap] = {}
        for number, keys in enumerate(self._inputs):
            overlap = self._overlap(number, result.intervention, result.circuit.anchors)
            if overlap.rows:
                key = self._stored.newest(keys.result(result.circuit, result.intervention))
                if not (self._stored.lacking(key, overlap.n_blocks) or self._stored.is_broken(key)):
                    whole[EarlierResult(number, key)] = overlap

        def worth(source: EarlierResult) -> tuple[object, int]:
            return results.generation(source.key), len(whole[source].rows)

        sources, covered = [], set[int]()
        for source in sorted(whole, key=worth, reverse=True):
            if not whole[source].rows.keys() <= covered:
                sources.append(source)
                covered.update(whole[source].rows)
        return sources

    def reuse(self, alike: Sequence[ReusableResult]) -> Iterator[Reuse]:
        """Reuse values, for results with the same positions and sources on the same inputs."""
        first, sources = alike[0]
        for index, source in enumerate(sources):
            keys = {sourced.result.key: sourced.sources[index].key for sourced in alike}
            overlap = self._overlap(source.inputs, first.intervention, first.circuit.anchors)
            yield Reuse(self._stored.files_with(keys.values()), keys, overlap.rows)

    def _find_overlap(self, inputs: int, intervention: str, positions: frozenset[Position]) -> Overlap:
        how, theirs = INTERVENTIONS[intervention], self._inputs[inputs].rows
        if not all(position.name in row.anchors for row in theirs for position in positions):
            return Overlap({}, 0)
        if how.positional and self._inputs[inputs].from_end != self._setting.keys.from_end:
            return Overlap({}, 0)

        def scored(rows: Sequence[RowFacts]) -> list[RowFacts]:
            return [row for row in rows if row.aligned or not how.paired]

        def identity(row: RowFacts) -> tuple[object, ...]:
            return (
                row.key,
                row.group_means if how.uses_mean_set else "",
                *map(row.token_at, sorted(positions)),
            )

        there = {identity(row): row.number for row in scored(theirs)}
        ours = scored(self._setting.keys.rows)
        rows = {row.number: there[identity(row)] for row in ours if identity(row) in there}
        return Overlap(rows, math.ceil(len(scored(theirs)) / BLOCK))


def known_values(
    folder: Folder, reuse: Sequence[Reuse], keys: Sequence[str], rows: Sequence[int], baselines: Floats
) -> Floats:
    """Return [key, row], with NaN where no stored value serves.

    A value serves only beside the `baselines` [row, 2] that it was stored with, up to rounding.
    """
    values = numpy.full((len(keys), len(rows)), numpy.nan)
    rounding = ROUNDING * numpy.abs(baselines[numpy.isfinite(baselines)]).max(initial=0)
    for source in reversed(reuse):
        columns = [i for i, row in enumerate(rows) if row in source.rows]
        old_keys, old_rows = [source.keys[key] for key in keys], [source.rows[rows[i]] for i in columns]
        stored = results.read_grid(folder, old_keys, old_rows, source.files)
        agrees = (numpy.abs(stored[..., :2] - baselines[columns]) <= rounding).all(-1)
        values[:, columns] = numpy.where(agrees, stored[..., 2], values[:, columns])
    return values
