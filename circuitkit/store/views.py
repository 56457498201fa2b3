"""Connecting DuckDB to a store's files.

The views are in `sql/`, which loads in name order, and in the pillars.
"""

import glob
import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import duckdb
import pyarrow

from circuitkit import pillars
from circuitkit.errors import InputError, shown
from circuitkit.store import schemas
from circuitkit.store.folder import Folder
from circuitkit.store.manifests import files_of, read_manifest
from circuitkit.store.records import Fields, has_died, read_records, scored_runs
from circuitkit.store.results import stored_results
from circuitkit.store.statistics import BANDS, SQL

log = logging.getLogger(__name__)

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "parquet_metadata_cache": True,
}
# A source -> the kind of its files. The first two have only what the shown runs need.
_SOURCES = {
    **{kind: kind for kind in ("results", "manifests", "prompts", "predictions", "attributions")},
    **{f"all_{kind}": kind for kind in ("results", "manifests")},
}
_LATEST = """SELECT * FROM _stored_runs WHERE status IN ('finished', 'partial') AND manifest IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY study ORDER BY started_at DESC, run_id) = 1"""
_REPAIR = "Run its study again to repair the store."


class Database(NamedTuple):
    connection: duckdb.DuckDBPyConnection
    faults: dict[str, str]  # a table that does not exist -> why a view that needs it cannot be answered


def connect(
    folder: Folder | None,
    run_ids: Sequence[str] = (),
    pending: Fields | None = None,
    query: str | None = None,
) -> Database:
    """An in-memory database, which takes no lock, over the files that are sound at this moment.

    The views show `run_ids`, or each study's latest run. `pending` is a record that is about to be written.
    Given the `query` that will be run, only the views that it needs are made.
    """
    records = read_records(folder) if folder else {}  # first: a record is written after the files it names
    records |= {pending["run_id"]: pending} if pending else {}
    runs = scored_runs(records)
    for run_id in run_ids:
        if records.get(run_id, {}).get("status") not in ("finished", "partial"):
            raise InputError(f"the store has no finished run {shown(run_id)}. The view `runs` lists them.")
    chosen = [records[run_id] for run_id in run_ids] or list({run["study"]: run for run in runs}.values())
    files, faults = _files(folder, chosen, runs) if folder else ({}, {})

    connection = duckdb.connect(config=_SETTINGS)
    set_up(connection)
    listed = json.dumps([r | {"status": "killed"} if has_died(r) else r for r in records.values()])
    connection.execute("CREATE TABLE _records AS SELECT $1 AS text", [listed])
    typed = (
        f"SELECT unnest(from_json(text, {_quoted(json.dumps([schemas.RUNS]))}), max_depth := 2) FROM _records"
    )
    sources = {
        "runs": "FROM _faulty_runs" if "runs" in faults else typed,
        "latest": f"FROM _stored_runs WHERE run_id IN {_listed(run['run_id'] for run in chosen)}::VARCHAR[]",
        "pinned": f"SELECT {bool(run_ids)} AS pinned",
    }
    for source, kind in _SOURCES.items():
        paths = [glob.escape(str(folder.path(kind, key))) for key in files.get(source, ())] if folder else []
        sources[source] = f"FROM _faulty_{source}" if source in faults else _parquet(kind, paths)
    # Binding every view would read every file's footer many times, for views that the query never uses.
    if script := _needed(_script(sources), query):
        connection.execute(re.sub(r"(?m)^(CREATE VIEW \w+)", r"\1 WITH (defer_binding)", script))
    return Database(connection, {f"_faulty_{source}": fault for source, fault in faults.items()})


def set_up(connection: duckdb.DuckDBPyConnection) -> None:
    # In a notebook with no widgets the bar is off already, and setting it is an error.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchone() == (True,):
        connection.execute("SET enable_progress_bar = false")
    connection.execute("SET TimeZone = 'UTC'")


def _files(
    folder: Folder, chosen: list[Fields], runs: list[Fields]
) -> tuple[dict[str, Collection[str]], dict[str, str]]:
    """The keys of each source's files, and for a source that would answer wrongly, why."""
    manifests, stored, faults = folder.survey("manifests"), stored_results(folder), {}
    files: dict[str, Collection[str]] = {
        kind: folder.survey(kind) for kind in ("prompts", "predictions", "attributions")
    }
    chosen = [run for run in chosen if run.get("manifest")]
    for source, some in (("manifests", chosen), ("all_manifests", runs)):
        needs = {name: run for run in some for name in files_of(manifests, run["manifest"])}
        files[source] = sorted(needs.keys() & manifests.keys())
        for name in needs.keys() - manifests.keys():
            faults[source] = (
                f"{folder.location}/{folder.name('manifests', name)} is missing or damaged, and lists the "
                f"results of the run {needs[name]['run_id']} of `{needs[name]['study']}`. {_REPAIR}"
            )
    sound = () if "manifests" in faults else chosen
    rows = [row for run in sound for row in read_manifest(folder, run["manifest"], "key", "n_examples")]
    files["results"] = sorted({name for row in rows for name in stored.files.get(row["key"], ())})
    files["all_results"] = sorted({name for names in stored.files.values() for name in names})
    missing = {
        r["key"] for r in rows if r["key"] and stored.lacking(r["key"], -(-r["n_examples"] // schemas.BLOCK))
    }
    for name, kind in folder.altered.items():
        spoilt = (
            ["all_results", *["results"] * bool(missing)]
            if kind == "results"
            else [kind] * (kind != "manifests")
        )
        faults |= dict.fromkeys(spoilt, f"{folder.location}/{name} is damaged: it fails its check. {_REPAIR}")
    if missing and "results" not in faults and all(run["status"] == "finished" for run in chosen):
        log.warning(
            "%d results are missing from %s/results and are left out; see `failures`. %s",
            *(len(missing), folder.location, _REPAIR),
        )
    return files, faults


def write_script(folder: Folder) -> None:
    """The same views for plain DuckDB, to be run inside the store's folder."""
    sources = {"runs": _runs_from_files(), "latest": _LATEST, "pinned": "SELECT false AS pinned"}
    for source, kind in _SOURCES.items():
        # A copy under another name, as sync tools make, has characters that a key does not.
        ours = "regexp_full_match(parse_filename(filename, true), '[0-9a-f-]+')"
        sources[source] = _parquet(kind, [f"{kind}/*.parquet"] * bool(folder.entries(kind)), ours)
    script = ("-- In this folder: duckdb -init views.sql\n" + _script(sources)).encode()
    with suppress(FileNotFoundError):
        if folder.place.local("views.sql", folder.place.entry("views.sql")).read_bytes() == script:
            return
    folder.place.write("views.sql", script)


def _script(sources: dict[str, str]) -> str:
    return "\n".join(
        [*(f"CREATE VIEW _stored_{name} AS {query};" for name, query in sources.items()), _views()]
    )


def _needed(script: str, query: str | None) -> str:
    """Each view and macro follows those that it uses. A query that lists or computes names gets them all."""
    if query is None or re.search(
        r"(?i)\b(show|query|query_table|pragma|information_schema|duckdb_\w+|pg_\w+|sqlite_\w+)\b", query
    ):
        return script
    named, kept = set(re.findall(r"\w+", query.lower())), []
    for statement in reversed(re.split(r"(?m)^(?=CREATE )", script)):
        if (name := re.match(r"CREATE \w+ (\w+)", statement)) and name[1] in named:
            named.update(re.findall(r"\w+", re.sub(r"(?m)^--.*", "", statement)))
            kept.append(statement)
    return "".join(reversed(kept))


@cache
def _views() -> str:
    return "\n".join(
        [BANDS, *(path.read_text("utf-8") for path in sorted(SQL.glob("*.sql"))), pillars.script()]
    )


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _parquet(kind: str, paths: list[str], where: str = "true") -> str:
    """With every column of either format, whichever the files have."""
    types = {field.name: _sql_type(field.type) for field in schemas.TABLES[kind]} | {"file": "UBIGINT"}
    types |= {"position": "INTEGER", "share": "DOUBLE"} if kind == "manifests" else {}
    empty = f"SELECT {', '.join(f'NULL::{sql} AS {name}' for name, sql in types.items())} WHERE false"
    if not paths:
        return empty
    options = f"hive_partitioning = false, union_by_name = {kind == 'manifests'}"
    stored = f"SELECT *, file_index AS file FROM read_parquet({_listed(paths)}, {options}) WHERE {where}"
    return f"{empty} UNION ALL BY NAME {stored}" if kind == "manifests" else stored


def _sql_type(arrow: pyarrow.DataType) -> str:
    if pyarrow.types.is_map(arrow):
        return "MAP(VARCHAR, VARCHAR)"
    return f"{_sql_type(arrow.value_type)}[]" if pyarrow.types.is_list(arrow) else str(arrow)


def _runs_from_files() -> str:
    columns = ", ".join(f"{_quoted(name)}: {_quoted(kind)}" for name, kind in schemas.RUNS.items())
    options = "format = 'unstructured', hive_partitioning = false, maximum_object_size = 268435456"
    return (
        f"SELECT * FROM read_json('runs/*.json', columns = {{{columns}}}, {options}) "
        "WHERE parse_filename(filename, true) = run_id"
    )
