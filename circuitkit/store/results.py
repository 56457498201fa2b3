"""Files of values. A result file holds whole blocks of examples, and lists them in its footer.

A file's name is a number and a mark. The number is one more than the highest that its writer saw, so the
names give the order in which files were written, whatever any clock says.
"""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import pyarrow

from circuitkit.store import schemas
from circuitkit.store.checked import FileFacts
from circuitkit.store.contents import broken_keys
from circuitkit.store.folder import Folder

Blocks = Mapping[str, Collection[int]]  # a result's key -> the numbers of its blocks
SCANS = 100  # up to so many keys are looked for file by file, since indexing a large store takes longer


def number_of(name: str) -> int:
    """Return a file's number, which is 0 for the baselines of format 1, since a hash names those."""
    number, dash, _ = name.partition("-")
    return int(number) if dash and number.isdecimal() else 0


def _new_name(folder: Folder, kind: str, writer: str | None, number: int | None = None) -> str:
    """The mark is half the writer's and half random, so that no name is ever used twice."""
    if number is None:
        number = 1 + max(map(number_of, folder.entries(kind)), default=0)
    return f"{number:020}-{(writer or uuid.uuid4().hex)[:6]}{uuid.uuid4().hex[:6]}"


def written_by(folder: Folder, kind: str, writer: str) -> dict[str, FileFacts]:
    """Return what an earlier attempt at a job left."""
    return folder.survey(kind, [name for name in folder.entries(kind) if f"-{writer[:6]}" in name])


def write_results(
    folder: Folder, table: Any, blocks: Blocks, writer: str | None = None, number: int | None = None
) -> None:
    """Where two files hold the same block, the views take the earlier one."""
    grouped = defaultdict(list)
    for key, numbers in blocks.items():
        grouped[tuple(sorted(numbers))].append(key)
    footer = {"blocks": list(grouped.items()), "broken": broken_keys(table)}
    folder.write_table("results", _new_name(folder, "results", writer, number), table, footer)


def generation(key: str) -> tuple[int, str]:
    """Order the computations of a result: `key`, then format 2's `key@RUN_ID`, then `key@N.RUN_ID`."""
    number, dot, run_id = key.partition("@")[2].rpartition(".")
    return int(number) if dot else 0, run_id


@dataclass(frozen=True)
class ResultFile:
    name: str
    blocks: dict[str, frozenset[int]]
    broken: frozenset[str]  # the keys that have a value that is not finite
    recomputed: list[str]  # the keys that have a generation

    @classmethod
    def of(cls, name: str, facts: FileFacts) -> "ResultFile":
        blocks: dict[str, frozenset[int]] = {}
        for numbers, keys in facts["blocks"]:
            blocks |= dict.fromkeys(keys, frozenset(numbers))
        return cls(name, blocks, frozenset(facts["broken"]), [key for key in blocks if "@" in key])


class Stored:
    """Which results a store has, and where.

    A result that is computed again gets a new generation, so that earlier runs keep their values.
    """

    def __init__(self, files: Iterable[ResultFile]) -> None:
        self.files, self._n_scans = list(files), 0
        recomputed = sorted((key for file in self.files for key in file.recomputed), key=generation)
        self._newest = {key.partition("@")[0]: key for key in recomputed}
        self._last_generation = generation(recomputed[-1])[0] if recomputed else 0

    def newest(self, key: str) -> str:
        return self._newest.get(key, key)

    def next_generation(self, key: str, run_id: str) -> str:
        return f"{key}@{self._last_generation + 1}.{run_id}"

    def blocks(self, key: str) -> set[int]:
        return {number for file in self._holders(key) for number in file.blocks[key]}

    def lacking(self, key: str, n_blocks: int) -> tuple[int, ...]:
        have = self.blocks(key)
        return tuple(number for number in range(n_blocks) if number not in have)

    def is_broken(self, key: str) -> bool:
        return any(key in file.broken for file in self._holders(key))

    def files_with(self, keys: Iterable[str]) -> list[str]:
        return sorted({file.name for key in keys for file in self._holders(key)})

    def _holders(self, key: str) -> list[ResultFile]:
        self._n_scans += 1
        if self._n_scans <= SCANS:
            return [file for file in self.files if key in file.blocks]
        return self._index.get(key, [])

    @cached_property
    def _index(self) -> dict[str, list[ResultFile]]:
        index = defaultdict(list)
        for file in self.files:
            for key in file.blocks:
                index[key].append(file)
        return index


@lru_cache(maxsize=4)
def _seen_files(location: str) -> dict[str, ResultFile]:
    """Remember files by name, which stands for one content for ever."""
    return {}


def stored_results(folder: Folder, trusting: bool = True) -> Stored:
    seen, sound = _seen_files(folder.location), folder.survey("results", trusting=trusting)
    files = {name: seen.get(name) or ResultFile.of(name, facts) for name, facts in sound.items()}
    seen.clear()
    seen.update(files)
    return Stored(files.values())


def read_grid(folder: Folder, keys: Sequence[str], examples: Sequence[int], files: Sequence[str]) -> Any:
    """Return [key, example, 3]: y_clean, y_corrupt and y_circuit, or NaN. The results were last seen in
    `files`.
    """
    import numpy
    from pyarrow import compute  # slow to import

    distinct_keys, key_at = numpy.unique(keys, return_inverse=True)
    distinct_examples, example_at = numpy.unique(numpy.array(examples, "int32"), return_inverse=True)
    wanted_keys, wanted_examples = pyarrow.array(distinct_keys.tolist()), pyarrow.array(distinct_examples)
    grid = numpy.full((len(distinct_keys), len(distinct_examples), 3), numpy.nan)
    try:
        folder.paths("results", files)
        for name in sorted(files, reverse=True):  # the earliest copy of a value is put in last
            table = folder.read_table("results", name)
            table = table.filter(compute.is_in(table["key"], wanted_keys))
            table = table.filter(compute.is_in(table["example"], wanted_examples))
            key_numbers = compute.index_in(table["key"], wanted_keys).to_numpy()
            example_numbers = distinct_examples.searchsorted(table["example"].to_numpy())
            columns = [table[column].to_numpy() for column in ("y_clean", "y_corrupt", "y_circuit")]
            grid[key_numbers, example_numbers] = numpy.stack(columns, axis=-1)
    except FileNotFoundError:  # a compaction has moved them
        return read_grid(folder, keys, examples, stored_results(folder).files_with(keys))
    return grid[key_at][:, example_at]


def rewrite(folder: Folder, tables: Sequence[tuple[Any, Blocks]], number: int | None = None) -> None:
    """Write one file from these blocks of these tables. With a `number`, it takes that place among the
    files.
    """
    from pyarrow import compute

    parts = []
    blocks: dict[str, set[int]] = defaultdict(set)
    for table, kept in tables:
        names = compute.binary_join_element_wise(table["key"], table["block"].cast("string"), " ")
        wanted = pyarrow.array([f"{key} {n}" for key, numbers in kept.items() for n in numbers], "string")
        parts.append(table.filter(compute.is_in(names, wanted)))
        for key, numbers in kept.items():
            if numbers:
                blocks[key].update(numbers)
    if blocks:
        write_results(folder, pyarrow.concat_tables(parts), blocks, number=number)


def write_baselines(folder: Folder, rows: list[dict[str, Any]], writer: str) -> None:
    """Write a row for each example, under a key of that example alone."""
    table = pyarrow.Table.from_pylist(rows, schemas.TABLES["baselines"])
    footer = {"keys": [row["key"] for row in rows], "broken": broken_keys(table)}
    folder.write_table("baselines", _new_name(folder, "baselines", writer), table, footer)


def baseline_files(files: Mapping[str, FileFacts], finite: bool = False) -> dict[str, str]:
    """Map each example's key to the last file that has it. Files of format 1 have no such keys."""
    found = {key: name for name, facts in files.items() for key in facts.get("keys", ())}
    for name, facts in files.items() if finite else ():
        for key in facts.get("broken", ()):
            if found.get(key) == name:
                del found[key]
    return found


def read_baselines(folder: Folder, files: Iterable[str]) -> dict[str, dict[str, Any]]:
    tables = (folder.read_table("baselines", name) for name in sorted(files))
    return {row.pop("key"): row for table in tables for row in table.to_pylist()}


def baselines_of(folder: Folder, keys: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return by key those of these baselines that the store has, each with the name of its `file`."""
    files = baseline_files(folder.survey("baselines")) if keys else {}
    stored = [key for key in keys if key in files]
    values = read_baselines(folder, {files[key] for key in stored})
    return {key: values[key] | {"file": files[key]} for key in stored}
