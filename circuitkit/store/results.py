"""Files of values. A result file holds whole blocks of examples, and lists them in its footer."""

import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow

from circuitkit.store import schemas
from circuitkit.store.contents import broken_keys
from circuitkit.store.folder import Facts, Folder

Blocks = Mapping[str, set[int]]  # a result's key -> the numbers of its blocks


def _file_name(writer: str | None = None, moment: str | None = None) -> str:
    return f"{moment or f'{time.time_ns():020}'}-{(writer or uuid.uuid4().hex)[:12]}"


def write_results(
    folder: Folder, table: Any, blocks: Blocks, writer: str | None = None, moment: str | None = None
) -> None:
    """Names sort by time. Where two files hold the same block, the views take the earlier one."""
    grouped = defaultdict(list)
    for key, numbers in blocks.items():
        grouped[tuple(sorted(numbers))].append(key)
    footer = {"blocks": list(grouped.items()), "broken": broken_keys(table)}
    folder.write_table("results", _file_name(writer, moment), table, footer)


def blocks_in(facts: Facts) -> dict[str, set[int]]:
    return {key: set(numbers) for numbers, keys in facts["blocks"] for key in keys}


def written_by(folder: Folder, kind: str, writer: str) -> dict[str, Facts]:
    """What an earlier attempt at a job left."""
    return folder.survey(kind, [name for name in folder.entries(kind) if name.endswith(writer[:12])])


class Stored:
    """Which results a store has, and where.

    A result that is computed again gets a new generation, `key@run_id`,
    so that earlier runs keep their values.
    """

    def __init__(self, files: Mapping[str, Facts]) -> None:
        self.blocks: dict[str, set[int]] = defaultdict(set)
        self.files: dict[str, list[str]] = defaultdict(list)
        self.broken: set[str] = set()
        for name, facts in files.items():
            self.broken.update(facts["broken"])
            for numbers, keys in facts["blocks"]:
                for key in keys:
                    self.blocks[key].update(numbers)
                    self.files[key].append(name)
        self._newest = {key.partition("@")[0]: key for key in self.blocks if "@" in key}

    def newest(self, key: str) -> str:
        return self._newest.get(key, key)

    def lacking(self, key: str, n_blocks: int) -> tuple[int, ...]:
        have = self.blocks.get(key, ())
        return tuple(number for number in range(n_blocks) if number not in have)


def stored_results(folder: Folder) -> Stored:
    return Stored(folder.survey("results"))


def read_values(folder: Folder, files: Iterable[str], keys: Collection[str]) -> Any:
    """The rows of these results. The earliest copy of a value comes last."""
    from pyarrow import compute  # slow to import

    tables = (
        folder.read_table("results", name, ["key", "example", "y_circuit"]) for name in sorted(files)[::-1]
    )
    wanted = pyarrow.array(list(keys))
    return pyarrow.concat_tables(table.filter(compute.is_in(table["key"], wanted)) for table in tables)


def rewrite(folder: Folder, tables: Sequence[tuple[Any, Blocks]], moment: str) -> None:
    """One file from these blocks of these tables, which takes its place in time at `moment`."""
    from pyarrow import compute

    parts = []
    blocks: dict[str, set[int]] = defaultdict(set)
    for table, kept in tables:
        names = compute.binary_join_element_wise(table["key"], table["block"].cast("string"), " ")
        wanted = pyarrow.array([f"{key} {n}" for key, numbers in kept.items() for n in numbers], "string")
        parts.append(table.filter(compute.is_in(names, wanted)))
        for key, numbers in kept.items():
            if numbers:
                blocks[key] |= numbers
    if blocks:
        write_results(folder, pyarrow.concat_tables(parts), blocks, moment=moment.partition("-")[0])


def write_baselines(folder: Folder, rows: list[dict[str, Any]], writer: str) -> None:
    """A row for each example, under a key of that example alone."""
    table = pyarrow.Table.from_pylist(rows, schemas.TABLES["baselines"])
    footer = {"keys": [row["key"] for row in rows], "broken": broken_keys(table)}
    folder.write_table("baselines", _file_name(writer), table, footer)


def stored_baselines(files: Mapping[str, Facts], finite: bool = False) -> dict[str, str]:
    """An example's key -> the newest file that has it. Files of format 1 have no such keys."""
    found = {key: name for name, facts in files.items() for key in facts.get("keys", ())}
    for name, facts in files.items() if finite else ():
        for key in facts.get("broken", ()):
            if found.get(key) == name:
                del found[key]
    return found


def read_baselines(folder: Folder, files: Iterable[str]) -> dict[str, dict[str, Any]]:
    tables = (folder.read_table("baselines", name) for name in sorted(files))
    return {row.pop("key"): row for table in tables for row in table.to_pylist()}
