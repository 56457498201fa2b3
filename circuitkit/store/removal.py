"""Removing a study from a store. It can be killed at any moment, and run again."""

import uuid
from collections.abc import Iterable
from typing import NamedTuple

from circuitkit.errors import InputError, choices, shown
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.leases import Lease, leased
from circuitkit.store.manifests import files_of, findings_key, read_manifest
from circuitkit.store.migrations import audits
from circuitkit.store.records import Fields, read_records, removal_notes
from circuitkit.store.results import number_of, rewrite, stored_results
from circuitkit.store.views import write_script


class Removal(NamedTuple):
    study: str
    runs: list[str]
    results: list[str]
    files: list[str]  # each `kind/key`


def plan_removal(folder: Folder, study: str) -> Removal:
    """Plan the removal, with what is left of earlier ones that were killed."""
    records = read_records(folder)
    if folder.altered:
        raise InputError(
            f"{folder.location}/{min(folder.altered)} is damaged, so what it uses is unknown. Run its study "
            "again."
        )
    runs = {run_id for run_id, record in records.items() if record["study"] == study}
    results, files = used_by(folder, (records[run_id] for run_id in runs))
    for note in removal_notes(folder).values():
        if note["study"] == study:
            runs.update(note["runs"])
            results.update(note["results"])
            files.update(note["files"])
    if not runs:
        known = sorted({record["study"] for record in records.values()})
        raise InputError(f"the store has no study {shown(study)}. {choices(study, known)}")
    kept_results, kept_files = used_by(folder, (r for r in records.values() if r["study"] != study))
    return Removal(study, sorted(runs), sorted(results - kept_results), sorted(files - kept_files))


def used_by(folder: Folder, records: Iterable[Fields]) -> tuple[set[str], set[str]]:
    """Return the results and the other files that these runs use."""
    manifests, results, files, seen = folder.survey("manifests"), set[str](), set[str](), set[str]()
    for record in records:
        files.update(record.get("uses", ()))
        if (name := record.get("manifest")) and name not in seen:
            seen.add(name)
            files.update(f"manifests/{key}" for key in files_of(manifests, name))
            files.update(f"manifests/{key}" for key in {findings_key(name)} & manifests.keys())
            if manifests.keys() >= set(files_of(manifests, name)):
                rows = read_manifest(folder, name, "key", "prompts")
                results.update(row["key"] for row in rows if row["key"])
                files.update(f"prompts/{row['prompts']}" for row in rows if row["prompts"])
    return results, files


def remove(folder: Folder, removal: Removal) -> None:
    """Carry out what the user has agreed to. Its note hides the study's runs at once, and is deleted last."""
    with leased(folder, f"the removal of `{removal.study}`", alone=True) as lease:
        if plan_removal(folder, removal.study) != removal:
            raise InputError(
                "the store has changed meanwhile, and nothing is deleted. Run the command again."
            )
        earlier = [key for key, note in removal_notes(folder).items() if note["study"] == removal.study]
        lease.confirm()
        folder.write_json("removals", note := uuid.uuid4().hex, removal._asdict())
        _delete(folder, lease, "runs", removal.runs)
        _delete_results(folder, lease, set(removal.results))
        for kind in KINDS:
            keys = [name.rpartition("/")[2] for name in removal.files if name.rpartition("/")[0] == kind]
            _delete(folder, lease, kind, keys)
        audits.migrate(folder)
        write_script(folder)
        _delete(folder, lease, "removals", [*earlier, note])


def _delete(folder: Folder, lease: Lease, kind: str, keys: list[str]) -> None:
    """Delete only what is listed: a key from a record is never taken for a path."""
    listed = folder.entries(kind) if keys else {}
    for key in keys:
        if key in listed:
            lease.confirm()
            folder.delete(kind, key)


def _delete_results(folder: Folder, lease: Lease, doomed: set[str]) -> None:
    for file in stored_results(folder).files:
        if doomed.isdisjoint(file.blocks):
            continue
        if kept := {key: numbers for key, numbers in file.blocks.items() if key not in doomed}:
            rewrite(folder, [(folder.read_table("results", file.name), kept)], number_of(file.name))
        lease.confirm()
        folder.delete("results", file.name)
