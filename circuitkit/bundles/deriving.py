"""A bundle's store: the values that a model gave, and all that follows from them without a model.

`bundle` derives it from the author's store. `verify` derives it again from the bundle's, and compares.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

from circuitkit.bundles.layout import STORE, STUDY
from circuitkit.circuits.units import Dictionary
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.report.paths import without_folders
from circuitkit.steps.missing import models_to_load
from circuitkit.steps.run import Run, new_run
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.merging import copy_what_is_used
from circuitkit.store.records import Fields
from circuitkit.study.plan import Plan

LAST_DIGITS = 1e-6  # relative: what another machine may change in a number that is worked out in float64
# The fields of a record that only say when and on what the author ran. Nothing is derived from them.
_CIRCUMSTANCES = ("run_id", "started_at", "finished_at", "heartbeat", "device", "versions")


def derive_store(plan: Plan, source: Folder, last: Fields) -> Run | None:
    """Run the plan in its own empty store, on the values of the run `last`. Return None if it lacks some."""
    copy_what_is_used(source, Folder(plan.request.store), last)
    if models_to_load(run := new_run(plan)):
        return None
    evaluate(run, Submit(), quiet=True)
    record = run.log.record
    record |= {key: _without_paths(record[key]) for key in ("warnings", "resolved", "models")}
    record |= {"host": "", "pid": 0, "pid_space": "", "source": f"../{STUDY}"}
    record |= {"device": last["device"], "versions": last["versions"]}
    record["resolved"]["store"] = STORE
    if "dictionaries" in record:  # from the bundle's folder
        sources = record["dictionaries"].items()
        record["dictionaries"] = {
            key: _from_bundle(Dictionary.of(x), plan.request.folder).as_data() for key, x in sources
        }
    run.folder.write_json("runs", run.run_id, record)
    return run


def _from_bundle(dictionary: Dictionary, folder: Path) -> Dictionary:
    if not dictionary.folder:
        return dictionary
    return dictionary._replace(folder=Path(dictionary.folder).relative_to(folder.resolve()).as_posix())


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return without_folders(value) if isinstance(value, str) else value


def differing_files(theirs: Folder, ours: Folder) -> Iterator[str]:
    """Yield each file or folder in which two stores differ, other than in when they were written."""
    old, new = (_contents(folder) for folder in (theirs, ours))
    for name in sorted(old.keys() | new.keys()):
        if not _is_same(old.get(name), new.get(name)):
            yield f"{STORE}/{name}"


def _contents(folder: Folder) -> dict[str, Any]:
    """Read every file. The folders whose files are named after a time, or after last digits, come as one."""
    root, contents = Path(folder.location), dict[str, Any]()
    files = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
    for kind in KINDS:
        sound = list(folder.survey(kind, trusting=False))
        files -= {folder.name(kind, key) for key in sound}
        if kind == "results" and sound:
            table = pyarrow.concat_tables(folder.read_table(kind, key) for key in sound)
            contents[kind] = table.sort_by([("key", "ascending"), ("example", "ascending")])
        elif kind == "manifests":
            contents[kind] = [_manifest_rows(folder, key) for key in sound]
        elif kind == "runs":
            records = (folder.read_json(kind, key) for key in sound)
            contents[kind] = [record | dict.fromkeys((*_CIRCUMSTANCES, "manifest")) for record in records]
        elif KINDS[kind].suffix == ".parquet":
            contents |= {folder.name(kind, key): folder.read_table(kind, key) for key in sound}
        else:
            contents |= {folder.name(kind, key): folder.path(kind, key).read_bytes() for key in sound}
    return contents | {name: (root / name).read_bytes() for name in files}


def _manifest_rows(folder: Folder, name: str) -> list[Fields]:
    rows = folder.read_table("manifests", name).to_pylist()
    return [row | {"manifest": row["manifest"] == name, "content": None} for row in rows]


def _is_same(old: Any, new: Any) -> bool:
    """A manifest's tags hold numbers as text."""
    if type(old) is not type(new):
        return False
    if old == new:
        return True
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, str):
        try:
            old, new = json.loads(old), json.loads(new)
        except ValueError:
            return False
    return (
        isinstance(old, float)
        and isinstance(new, float)
        and math.isclose(old, new, rel_tol=LAST_DIGITS, abs_tol=1e-12)
    )
