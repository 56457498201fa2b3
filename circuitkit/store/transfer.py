"""Joining stores, and removing a study from one. Either can be killed at any moment and run again."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from circuitkit.errors import InputError, choices, shown
from circuitkit.files import digest
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.manifests import files_of, read_manifest
from circuitkit.store.records import Fields, in_progress, read_records
from circuitkit.store.results import blocks_in, rewrite, stored_results
from circuitkit.store.views import write_script


def merge(source: Folder, target: Folder) -> tuple[int, int]:
    """Returns how many runs and results were new.

    Records go last, so that a run shows only when it is whole.
    """
    records = read_records(source)
    for key in source.survey("reads").keys() & target.survey("reads").keys():
        if (ours := source.read_json("reads", key))["hash"] != target.read_json("reads", key)["hash"]:
            raise InputError(
                f"{source.location} and {target.location} first saw different versions of {ours['path']}, "
                "which "
                "a metric reads, so their values cannot be told apart. Remove that metric's studies from one."
            )
    files = {
        kind: source.survey(kind) for kind in KINDS if kind not in ("runs", "removals") and "/" not in kind
    }
    for name in source.altered:
        raise InputError(f"{source.location}/{name} is damaged. Run its study again there, and then merge.")
    target.create()
    have, new = stored_results(target).blocks, set()
    for name, facts in files.pop("results").items():
        lacking = {
            key: numbers - have[key] for key, numbers in blocks_in(facts).items() if numbers - have[key]
        }
        if lacking:
            rewrite(target, [(source.read_table("results", name), lacking)], moment=name)
        for key, numbers in lacking.items():
            have[key] |= numbers
            new.add(key)
    for kind, keys in files.items():
        for key in keys.keys() - target.survey(kind).keys():
            target.write(kind, key, source.path(kind, key).read_bytes())
    known = read_records(target)
    runs = [r for run, r in records.items() if run not in known or known[run]["heartbeat"] < r["heartbeat"]]
    for record in runs:
        target.write_json("runs", record["run_id"], record)
    write_script(target)
    return len(runs), len(new)


class Removal(NamedTuple):
    study: str
    runs: list[str]
    results: list[str]
    files: list[str]  # each `kind/key`


def plan_removal(folder: Folder, study: str) -> Removal:
    """With what is left of an earlier removal that was killed."""
    for run_id in in_progress(folder):
        raise InputError(f"the run {run_id} is in progress, and may rely on these results. Remove after it.")
    records, earlier = read_records(folder), Removal(study, [], [], [])
    for name in folder.altered:
        raise InputError(
            f"{folder.location}/{name} is damaged, so what it uses is unknown. Run its study again."
        )
    if folder.has("removals", digest(study)):
        earlier = Removal(*map(folder.read_json("removals", digest(study)).get, Removal._fields))
    runs = [*earlier.runs, *(run for run, record in records.items() if record["study"] == study)]
    if not runs:
        known = sorted({record["study"] for record in records.values()})
        raise InputError(f"the store has no study {shown(study)}. {choices(study, known)}")
    results, files = _used(folder, (r for r in records.values() if r["study"] == study))
    kept_results, kept_files = _used(folder, (r for r in records.values() if r["study"] != study))
    return Removal(
        study,
        runs,
        sorted({*earlier.results, *results} - kept_results),
        sorted({*earlier.files, *files} - kept_files),
    )


def _used(folder: Folder, records: Iterable[Fields]) -> tuple[set[str], set[str]]:
    manifests, results, files, seen = folder.survey("manifests"), set[str](), set[str](), set[str]()
    for record in records:
        files.update(record.get("uses", ()))
        if (name := record.get("manifest")) and name not in seen:
            seen.add(name)
            files.update(f"manifests/{key}" for key in files_of(manifests, name))
            if manifests.keys() >= set(files_of(manifests, name)):
                for row in read_manifest(folder, name, "key", "prompts"):
                    results.update(filter(None, [row["key"]]))
                    files.update([f"prompts/{row['prompts']}"] if row["prompts"] else [])
    return results, files


def remove(folder: Folder, removal: Removal) -> None:
    """The note hides the study's runs at once, and is deleted last."""
    folder.create()
    folder.write_json("removals", digest(removal.study), removal._asdict())
    doomed = set(removal.results)
    for name, facts in folder.survey("results").items():
        if not doomed.isdisjoint(blocks := blocks_in(facts)):
            if kept := {key: numbers for key, numbers in blocks.items() if key not in doomed}:
                rewrite(folder, [(folder.read_table("results", name), kept)], moment=name)
            folder.delete("results", name)
    by_kind = defaultdict(list, runs=removal.runs)
    for kind, _, key in (name.rpartition("/") for name in removal.files):
        by_kind[kind].append(key)
    for kind in KINDS:
        for key in folder.entries(kind).keys() & by_kind[kind]:
            folder.delete(kind, key)
    write_script(folder)
    folder.delete("removals", digest(removal.study))
