"""Finding a result's values among those of the same circuit on other rows, as when a task has grown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy

from circuitkit.circuits.positions import Position
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.store.schemas import BLOCK
from circuitkit.study.keys import Keys, Row
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import Wanted

Sources = tuple[tuple[int, str], ...]  # which earlier inputs, and the result's key on them


@dataclass(frozen=True)
class Reuse:
    """Stored values for some of a job's rows, for each of its results."""

    files: list[str]
    keys: dict[str, str]  # the result -> the stored one
    rows: dict[int, int]  # the row -> its row there


def _family(setting: Setting) -> str:
    return digest(setting.model.key, setting.task.metric.key)[:16]


def keep_inputs(folder: Folder, setting: Setting) -> str:
    """What a later run needs to work out this setting's keys. Returns `kind/key`."""
    keys = setting.keys
    content = {"examples": keys.examples, "means": keys.means, "rows": keys.rows}
    if not folder.has("inputs", key := _family(setting) + digest(content)[:16]):
        folder.write_json("inputs", key, content)
    return f"inputs/{key}"


class Earlier:
    """The rows that a setting's model and metric have been run on before, the newest first."""

    def __init__(self, folder: Folder, stored: results.Stored, setting: Setting) -> None:
        self._folder, self._stored, self._setting = folder, stored, setting
        self._shared = cache(self._shared_rows)

    @cached_property
    def _inputs(self) -> list[Keys]:
        ours, entries = self._setting.keys, self._folder.entries("inputs")
        names = self._folder.survey(
            "inputs", [key for key in entries if key.startswith(_family(self._setting))]
        )
        found = (
            self._folder.read_json("inputs", n) for n in sorted(names, key=lambda n: -entries[n].modified)
        )
        inputs = (
            Keys(x["examples"], x["means"], ours.process_weights, [Row(*row) for row in x["rows"]])
            for x in found
        )
        examples = {row.key for row in ours.rows}
        return [
            keys for keys in inputs if keys != replace(ours) and any(row.key in examples for row in keys.rows)
        ]

    def sources(self, one: Wanted) -> Sources:
        """None for a result that is being computed afresh."""
        assert one.variant.circuit
        circuit, found, known = one.variant.circuit, [], set[int]()
        for number, keys in enumerate(self._inputs if "@" not in one.key else ()):
            rows, n_blocks = self._shared(number, one.intervention, frozenset(circuit.positions))
            if not rows.keys() <= known:
                key = self._stored.newest(keys.result(circuit, one.intervention))
                if not (self._stored.lacking(key, n_blocks) or key in self._stored.broken):
                    found.append((number, key))
                    known |= rows.keys()
        return tuple(found)

    def reuse(self, alike: Sequence[tuple[Wanted, Sources]]) -> Iterator[Reuse]:
        """For results with the same positions, and sources on the same inputs."""
        first, sources = alike[0]
        assert first.variant.circuit
        for i, (number, _) in enumerate(sources):
            keys = {one.key: found[i][1] for one, found in alike}
            files = sorted({name for key in keys.values() for name in self._stored.files[key]})
            yield Reuse(
                files,
                keys,
                self._shared(number, first.intervention, frozenset(first.variant.circuit.positions))[0],
            )

    def _shared_rows(
        self, number: int, name: str, positions: frozenset[Position]
    ) -> tuple[dict[int, int], int]:
        """Our rows -> those that must have the same value there; and how many blocks a result has there."""
        how, theirs = INTERVENTIONS[name], self._inputs[number].rows
        if not all(position.name in row.anchors for row in theirs for position in positions):
            return {}, 0

        def identities(rows: Sequence[Row]) -> Iterator[tuple[object, int]]:
            for row in (row for row in rows if row.aligned or not how.paired):
                yield (
                    (row.key, row.group_means * how.means, *map(row.token_at, sorted(positions))),
                    row.number,
                )

        there = dict(scored := list(identities(theirs)))
        return {row: there[same] for same, row in identities(self._setting.keys.rows) if same in there}, -(
            -len(scored) // BLOCK
        )


def known_values(folder: Folder, reuse: Sequence[Reuse], keys: Sequence[str], rows: Sequence[int]) -> Any:
    """[key, row], with NaN where no stored value serves."""
    from pyarrow import array, compute

    values = numpy.full((len(keys), len(rows)), numpy.nan)
    for source in reversed(reuse):
        columns = [i for i, row in enumerate(rows) if row in source.rows]
        old_keys, key_at = numpy.unique([source.keys[key] for key in keys], return_inverse=True)
        old_rows, row_at = numpy.unique([source.rows[rows[i]] for i in columns], return_inverse=True)
        table = results.read_values(folder, source.files, old_keys.tolist())
        table = table.filter(compute.is_in(table["example"], array(old_rows, "int32")))
        stored = numpy.full((len(old_keys), len(old_rows)), numpy.nan)
        at = compute.index_in(table["key"], array(old_keys.tolist())).to_numpy()
        stored[at, old_rows.searchsorted(table["example"].to_numpy())] = table["y_circuit"].to_numpy()
        values[:, columns] = stored[key_at][:, row_at]
    return values
