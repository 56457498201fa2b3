"""The runs and the files that one query sees, whatever else goes on in the store meanwhile."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from circuitkit.errors import InputError, shown
from circuitkit.store import schemas
from circuitkit.store.folder import Folder
from circuitkit.store.manifests import files_of, findings_key, read_manifest
from circuitkit.store.records import Fields, read_records, scored_runs, still_shown
from circuitkit.store.results import stored_results

log = logging.getLogger(__name__)

# A source of the views -> the kind of its files. The first two have only what the shown runs need.
SOURCES = {
    **{kind: kind for kind in ("results", "manifests", "prompts", "predictions", "attributions", "texts")},
    **{f"all_{kind}": kind for kind in ("results", "manifests")},
    "repeating": "prompts",  # those that may have identical rows, which every interval must know of
}
ATTEMPTS = 100
_REPAIR = "Run its study again to repair the store."


class Snapshot(NamedTuple):
    records: list[Fields]  # of every run
    shown: list[Fields]  # of the runs that the views show
    paths: dict[str, list[Path]]  # by source
    faults: dict[str, str]  # a source that would answer wrongly -> why
    n_missing: int = 0  # results of the shown runs


class _Files(NamedTuple):
    keys: dict[str, Collection[str]]  # by source
    faults: dict[str, str]
    n_missing: int  # results of the shown runs


def snapshot(
    folder: Folder, run_ids: Sequence[str], pending: Fields | None, sources: Collection[str]
) -> Snapshot:
    """It is taken again if a compaction or a removal takes a file or a run away meanwhile."""
    for _ in range(ATTEMPTS):
        stored = read_records(folder)  # first: a record is written after the files it names
        records = stored | {pending["run_id"]: pending} if pending else stored
        runs = scored_runs(records)
        for run_id in run_ids:
            if records.get(run_id, {}).get("status") not in ("finished", "partial"):
                raise InputError(
                    f"the store has no finished run {shown(run_id)}. The view `runs` lists them."
                )
        chosen = [records[run_id] for run_id in run_ids] or list({run["study"]: run for run in runs}.values())
        try:
            files = _files(folder, chosen, runs if "all_manifests" in sources else [])
            paths = {source: folder.paths(SOURCES[source], files.keys[source]) for source in sources}
        except FileNotFoundError:
            continue
        if len(still_shown(folder, stored) or ()) < len(stored):
            continue
        if files.n_missing and "results" not in files.faults:
            log.warning(
                "%d results are missing from %s/results and are left out; see `failures`. %s",
                *(files.n_missing, folder.location, _REPAIR),
            )
        return Snapshot(list(records.values()), chosen, paths, files.faults, files.n_missing)
    raise TimeoutError(f"{folder.location} keeps changing under the query")


def _files(folder: Folder, chosen: list[Fields], history: list[Fields]) -> _Files:
    manifests, stored, faults = folder.survey("manifests"), stored_results(folder), {}
    keys: dict[str, Collection[str]] = {
        kind: folder.survey(kind) for kind in ("prompts", "predictions", "attributions", "texts")
    }
    distinct = {key for run in (*chosen, *history) for key in run.get("distinct_prompts", ())}
    keys["repeating"] = sorted(set(keys["prompts"]) - distinct)
    chosen = [run for run in chosen if run.get("manifest")]
    for source, runs in (("manifests", chosen), ("all_manifests", history)):
        needs = {name: run for run in runs for name in files_of(manifests, run["manifest"])}
        keys[source] = sorted({*needs, *(findings_key(run["manifest"]) for run in runs)} & manifests.keys())
        for name in needs.keys() - manifests.keys():
            faults[source] = (
                f"{folder.location}/{folder.name('manifests', name)} is missing or damaged, and lists the "
                f"results of the run {needs[name]['run_id']} of `{needs[name]['study']}`. {_REPAIR}"
            )
    n_blocks: dict[str, int] = {}  # by result
    for name in {run["manifest"] for run in chosen if "manifests" not in faults}:
        rows = read_manifest(folder, name, "key", "n_examples", "prompts")
        for lost in {row["prompts"] for row in rows if row["prompts"]} - distinct - set(keys["prompts"]):
            faults["repeating"] = (
                f"{folder.location}/{folder.name('prompts', lost)} is missing or damaged, and an interval "
                f"needs it to tell which rows are repeated. {_REPAIR}"
            )
        n_blocks |= {row["key"]: -(-row["n_examples"] // schemas.BLOCK) for row in rows if row["key"]}
    keys["results"] = stored.files_with(n_blocks)
    keys["all_results"] = [file.name for file in stored.files]
    n_missing = sum(bool(stored.lacking(key, count)) for key, count in n_blocks.items())
    for name, kind in folder.altered.items():
        if kind == "results":
            spoilt = ["all_results", "results"] if n_missing else ["all_results"]
        else:
            spoilt = [] if kind == "manifests" else [kind]
        faults |= dict.fromkeys(spoilt, f"{folder.location}/{name} is damaged: it fails its check. {_REPAIR}")
    expected_whole = all(run["status"] == "finished" for run in chosen)
    return _Files(keys, faults, n_missing if expected_whole else 0)
