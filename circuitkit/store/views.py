"""Connecting DuckDB to a store's files.

The views are in `sql/`, which loads in name order after the statistics' macros, and in the analyses.
"""

import glob
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow

from circuitkit.analyses import ANALYSES
from circuitkit.statistics import macros
from circuitkit.store import schemas
from circuitkit.store.folder import Folder
from circuitkit.store.records import Fields, has_died
from circuitkit.store.snapshot import SOURCES, Snapshot

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "parquet_metadata_cache": True,
}
_LATEST = """SELECT * FROM _stored_runs WHERE status IN ('finished', 'partial') AND manifest IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY study ORDER BY started_at DESC, run_id) = 1"""


class Database(NamedTuple):
    connection: duckdb.DuckDBPyConnection
    faults: dict[str, str]  # a table that does not exist -> why a view that needs it cannot be answered
    paths: list[Path]  # the files that it may read


def names_used(query: str | None) -> frozenset[str]:
    """Return every word of a query, and of the views and macros that it needs."""
    return _needed(query)[1]


def connect(seen: Snapshot, is_pinned: bool, query: str | None = None) -> Database:
    """Open an in-memory database, which takes no lock, over the files of a snapshot.

    It `is_pinned` if its runs were named. Given the `query` that will be run, only the views that it needs
    are made: binding them all would read every file's footer many times.
    """
    views, named = _needed(query)
    connection = duckdb.connect(config=_SETTINGS)
    set_up(connection)
    sources = {"pinned": f"SELECT {is_pinned} AS pinned"}
    for source, records in (("runs", seen.records), ("latest", seen.shown)):
        if "runs" in seen.faults:
            sources[source] = "FROM _faulty_runs"
        elif f"_stored_{source}" in named:
            sources[source] = _runs_from_records(connection, f"_{source}_text", records)
    for source in (source for source in SOURCES if f"_stored_{source}" in named):
        paths = [glob.escape(str(path)) for path in seen.paths.get(source, ())]
        faulty = source in seen.faults
        sources[source] = f"FROM _faulty_{source}" if faulty else _parquet(SOURCES[source], paths)
    script = _script(sources, views)
    connection.execute(re.sub(r"(?m)^(CREATE VIEW \w+)", r"\1 WITH (defer_binding)", script))
    faults = {f"_faulty_{source}": fault for source, fault in seen.faults.items()}
    return Database(connection, faults, [path for paths in seen.paths.values() for path in paths])


def _runs_from_records(connection: duckdb.DuckDBPyConnection, table: str, records: list[Fields]) -> str:
    listed = json.dumps([r | {"status": "killed"} if has_died(r) else r for r in records])
    connection.execute(f"CREATE TABLE {table} AS SELECT $1 AS text", [listed])
    structure = _quoted(json.dumps([schemas.RUNS]))
    return f"SELECT unnest(from_json(text, {structure}), max_depth := 2) FROM {table}"


def set_up(connection: duckdb.DuckDBPyConnection) -> None:
    # In a notebook with no widgets the bar is off already, and setting it is an error.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchone() == (True,):
        connection.execute("SET enable_progress_bar = false")
    connection.execute("SET TimeZone = 'UTC'")


def write_script(folder: Folder) -> None:
    """Write the same views for plain DuckDB, to be run inside the store's folder."""
    sources = {"runs": _runs_from_files(), "latest": _LATEST, "pinned": "SELECT false AS pinned"}
    for source, kind in SOURCES.items():
        # A copy under another name, as sync tools make, has characters that a key does not.
        ours = "regexp_full_match(parse_filename(filename, true), '[0-9a-f-]+')"
        sources[source] = _parquet(kind, [f"{kind}/*.parquet"] * bool(folder.entries(kind)), ours)
    script = ("-- In this folder: duckdb -init views.sql\n" + _script(sources, _views())).encode()
    with suppress(FileNotFoundError):
        if folder.place.local("views.sql", folder.place.entry("views.sql")).read_bytes() == script:
            return
    folder.place.write("views.sql", script)


def _script(sources: dict[str, str], views: str) -> str:
    return "\n".join([*(f"CREATE VIEW _stored_{name} AS {query};" for name, query in sources.items()), views])


@lru_cache(maxsize=16)
def _needed(query: str | None) -> tuple[str, frozenset[str]]:
    """Return the views and macros that a query needs, and every word in them and in it.

    Each follows those that it uses. A query that lists or computes names gets them all.
    """
    if query is None or re.search(
        r"(?i)\b(show|query|query_table|pragma|information_schema|duckdb_\w+|pg_\w+|sqlite_\w+)\b", query
    ):
        return _views(), frozenset(re.findall(r"\w+", _views()))
    named, kept = set(re.findall(r"\w+", query.lower())), []
    for statement in reversed(re.split(r"(?m)^(?=CREATE )", _views())):
        if (name := re.match(r"CREATE \w+ (\w+)", statement)) and name[1] in named:
            named.update(re.findall(r"\w+", re.sub(r"(?m)^ *--.*", "", statement)))
            kept.append(statement)
    return "".join(reversed(kept)), frozenset(named)


@cache
def _views() -> str:
    files = sorted((Path(__file__).parent / "sql").glob("*.sql"))
    views = [*(path.read_text("utf-8") for path in files), *(analysis.sql for analysis in ANALYSES.values())]
    return "\n".join([macros(), *views])


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _parquet(kind: str, paths: list[str], where: str = "true") -> str:
    """Select from the files, with every column of either format, whichever they have."""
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
