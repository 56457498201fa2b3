"""Compaction, clean-up and repair. All are safe beside a query, and none loses a result."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from circuitkit.errors import InputError
from circuitkit.files import MB
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.manifests import files_of
from circuitkit.store.records import in_progress, read_records, scored_runs
from circuitkit.store.results import blocks_in, rewrite

MERGED_BYTES = 32 * MB
ABANDONED_SECONDS = 3600


def compact(folder: Folder) -> tuple[int, int]:
    files, entries = folder.survey("results", trusting=False), folder.entries("results")
    groups = list(_neighbours({name: entries[name].size for name in files if name in entries}))
    for names in groups:
        if len(names) > 1:
            folder.create()
            seen: dict[str, set[int]] = defaultdict(set)
            tables = []
            for name in names:
                new = {key: numbers - seen[key] for key, numbers in blocks_in(files[name]).items()}
                tables.append((folder.read_table("results", name), new))
                for key, numbers in new.items():
                    seen[key] |= numbers
            rewrite(folder, tables, moment=names[0])
            for name in names:
                folder.delete("results", name)
    return len(files), len(groups)


def _neighbours(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Only files next in time are merged, so that the earliest copy of a block stays the earliest."""
    group: list[str] = []
    total = 0
    for name, size in sizes.items():
        if group and total + size > MERGED_BYTES:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    if group:
        yield group


def clean(folder: Folder) -> int:
    for run_id in in_progress(folder):
        raise InputError(f"the run {run_id} is in progress, and needs its activations. Clean up after it.")
    freed = 0
    for kind in ("", *KINDS):
        for name, entry in folder.place.list(kind).items():
            abandoned = time.time() - entry.modified > ABANDONED_SECONDS
            if abandoned if re.fullmatch(r"\.[0-9a-f]{32}\.tmp", name) else kind.startswith("cache/"):
                folder.place.delete(f"{kind}/{name}".lstrip("/"))
                freed += entry.size
    return freed


def repair(folder: Folder, study: str) -> list[str]:
    """Set aside what is unsound. Returns the study's runs whose manifests are gone, now marked `lost`."""
    for kind in ("prompts", "predictions", "attributions"):
        folder.survey(kind)
    manifests, runs = folder.survey("manifests"), scored_runs(read_records(folder), study)
    lost = [run for run in runs if not manifests.keys() >= set(files_of(manifests, run["manifest"]))]
    for run in lost:
        folder.write_json("runs", run["run_id"], run | {"status": "lost"})
    return [run["run_id"] for run in lost]
