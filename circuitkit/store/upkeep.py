"""Compaction, clean-up and repair. All are safe beside a query, and none loses a result."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from circuitkit.files import MB
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.leases import leased
from circuitkit.store.manifests import files_of
from circuitkit.store.records import read_records, scored_runs
from circuitkit.store.results import ResultFile, number_of, rewrite, stored_results

MERGED_BYTES = 32 * MB
# A run tidies up once merging into files of this size would spare so many of them.
TIDY_BYTES, TIDY_FILES = MB // 4, 16
ABANDONED_SECONDS = 3600


def compact(folder: Folder) -> tuple[int, int]:
    """Return how many result files there were, and are."""
    with leased(folder, "a compaction"):
        before = len(stored_results(folder, trusting=False).files)
        return before, _merge_files(folder, MERGED_BYTES)


def tidy(folder: Folder) -> None:
    """Merge small files, for a run that is under its own lease.

    It keeps a query's cost from growing with the number of runs.
    """
    sizes = [entry.size for entry in folder.entries("results").values()]
    if len(sizes) - len(list(_neighbours(sizes, TIDY_BYTES))) >= TIDY_FILES:
        _merge_files(folder, TIDY_BYTES)


def _merge_files(folder: Folder, limit: int) -> int:
    """Return how many are left."""
    while True:
        files, entries = stored_results(folder).files, folder.entries("results")
        files = [file for file in files if file.name in entries]
        groups = [files[span] for span in _neighbours([entries[file.name].size for file in files], limit)]
        try:
            for group in groups:
                if len(group) > 1:
                    _merge(folder, group)
        except FileNotFoundError:  # another compaction has got there first
            continue
        return len(groups)


def _merge(folder: Folder, files: Sequence[ResultFile]) -> None:
    seen: dict[str, set[int]] = defaultdict(set)
    tables = []
    for file in files:
        new = {key: numbers - seen[key] for key, numbers in file.blocks.items()}
        tables.append((folder.read_table("results", file.name), new))
        for key, numbers in new.items():
            seen[key] |= numbers
    rewrite(folder, tables, number_of(files[-1].name))
    for file in files:
        folder.delete("results", file.name)


def _neighbours(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Only files next in order are merged, so that the earliest copy of a block stays the earliest."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def clean(folder: Folder) -> int:
    """Return the bytes freed."""
    freed = 0
    with leased(folder, "a clean-up", alone=True) as lease:
        for kind in ("", *KINDS):
            for name, entry in folder.place.list(kind).items():
                abandoned = time.time() - entry.modified > ABANDONED_SECONDS
                if abandoned if re.fullmatch(r"\.[0-9a-f]{32}\.tmp", name) else kind.startswith("cache/"):
                    lease.confirm()
                    folder.place.delete(f"{kind}/{name}".lstrip("/"))
                    freed += entry.size
    return freed


def repair(folder: Folder, study: str) -> list[str]:
    """Set aside what is unsound. Returns the study's runs whose manifests are gone, now marked `lost`."""
    for kind in ("prompts", "predictions", "attributions", "texts"):
        folder.survey(kind)
    runs = scored_runs(read_records(folder), study)  # first: a record is written after the files it names
    manifests = folder.survey("manifests")
    lost = [run for run in runs if not manifests.keys() >= set(files_of(manifests, run["manifest"]))]
    for run in lost:
        folder.write_json("runs", run["run_id"], run | {"status": "lost"})
    return [run["run_id"] for run in lost]
