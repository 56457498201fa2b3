"""Giving its findings to an audit from a release that stored only the values behind them.

The findings are worked out once, by that release's rules, and become further rows of the run's manifest, in a
file of their own. No stored file changes. A run or a merge writes that file into the store. A query never
writes to a store, so until then it keeps the file in the user's cache folder.
"""

from pathlib import Path

from circuitkit.audit.outcomes import AuditRow
from circuitkit.files import digest
from circuitkit.memo import cache_folder
from circuitkit.store.folder import Folder
from circuitkit.store.manifests import ManifestRow, files_of, findings_key, read_manifest
from circuitkit.store.records import Fields, read_records, scored_runs
from circuitkit.store.snapshot import SOURCES, snapshot
from circuitkit.store.views import connect


def migrate(folder: Folder) -> None:
    """Store the findings of each study's latest run, which is all that `views.sql` shows."""
    for run in {run["study"]: run for run in scored_runs(read_records(folder))}.values():
        if _lacks_findings(folder, run) and (rows := _findings(folder, run)):
            folder.write_table("manifests", findings_key(run["manifest"]), rows)


def findings_file(folder: Folder, run: Fields) -> Path | None:
    """Return a local file with a run's findings, if neither its manifest nor a migration has stored them."""
    if not _lacks_findings(folder, run):
        return None
    cache = Folder(str(cache_folder() / "migrated" / digest(folder.location)))
    if not cache.has("manifests", key := findings_key(run["manifest"])):
        if not (rows := _findings(folder, run)):
            return None
        cache.write_table("manifests", key, rows)
    return cache.path("manifests", key)


def _lacks_findings(folder: Folder, run: Fields) -> bool:
    name = run.get("manifest")
    if not (name and run.get("resolved", {}).get("audit")) or folder.has("manifests", findings_key(name)):
        return False
    if not (manifests := folder.survey("manifests")).keys() >= set(files_of(manifests, name)):
        return False  # the query reports that
    return not any("outcome" in dict(row["tags"] or ()) for row in read_manifest(folder, name, "tags"))


def _findings(folder: Folder, run: Fields) -> list[ManifestRow]:
    """Return no rows while some of the run's values are damaged or missing, so that none is stored wrong."""
    seen = snapshot(folder, [run["run_id"]], None, list(SOURCES))
    if seen.faults or seen.n_missing:
        return []
    with connect(seen, is_pinned=True).connection as database:
        cursor = database.execute(Path(__file__).with_suffix(".sql").read_text("utf-8"))
        names = [column[0] for column in cursor.description]
        found = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
    first = len(read_manifest(folder, run["manifest"]))
    return [
        {
            "manifest": run["manifest"],
            "ordinal": ordinal,
            **{name: row.pop(name) for name in ("model", "task", "circuit", "intervention")},
            "role": row.pop("test"),
            "variant": row.pop("detail"),
            "tags": AuditRow(**row, earlier_rules=True).as_tags(),
        }
        for ordinal, row in enumerate(found, first)
    ]
