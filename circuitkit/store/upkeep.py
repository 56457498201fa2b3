"""Compaction and clean-up. Both are safe beside a query, and neither loses a result."""

import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
from pyarrow import parquet

from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.store.folder import Folder
from circuitkit.store.records import has_died, read_records
from circuitkit.store.results import read_footer, stored_blocks, write_results

MERGED_BYTES = 32 * MB
ABANDONED_SECONDS = 3600


def compact(folder: Folder) -> tuple[int, int]:
    before = [path for path in folder.files("results") if folder.open(path, read_footer) is not None]
    groups = list(_neighbours(before))
    for paths in groups:
        if len(paths) > 1:
            _merge(folder, paths)
    return len(before), len(groups)


def _neighbours(paths: list[Path]) -> Iterator[list[Path]]:
    """Only files next in time are merged, so that the earliest copy of a block stays the earliest."""
    group: list[Path] = []
    size = 0
    for path in paths:
        if group and size + path.stat().st_size > MERGED_BYTES:
            yield group
            group, size = [], 0
        group.append(path)
        size += path.stat().st_size
    if group:
        yield group


def _merge(folder: Folder, paths: list[Path]) -> None:
    from pyarrow import compute  # slow to import

    blocks: dict[str, set[int]] = {}
    tables = []
    for path in paths:
        table, repeated = parquet.ParquetFile(path).read(), []
        for key, numbers in stored_blocks(folder, [path]).items():
            repeated += [f"{key} {number}" for number in numbers & blocks.setdefault(key, set())]
            blocks[key] |= numbers
        if repeated:
            names = compute.binary_join_element_wise(table["key"], table["block"].cast("string"), " ")
            table = table.filter(compute.invert(compute.is_in(names, pyarrow.array(repeated))))
        tables.append(table)
    write_results(folder, pyarrow.concat_tables(tables), blocks, moment=paths[0].stem.partition("-")[0])
    for path in paths:
        path.unlink(missing_ok=True)


def clean(folder: Folder) -> int:
    for name, record in read_records(folder).items():
        fresh = time.time() - folder.path("runs", name).stat().st_mtime < 120
        if record["status"] == "running" and fresh and not has_died(record):
            raise InputError(f"the run {name} is in progress, and needs its activations. Clean up after it.")
    stale = [p for p in folder.root.rglob(".*.tmp") if time.time() - p.stat().st_mtime > ABANDONED_SECONDS]
    freed = 0
    for path in [*folder.files("cache/means"), *(path for path in stale if len(path.name) == 37)]:
        freed += path.stat().st_size
        path.unlink()
    return freed
