"""Connecting DuckDB to a store's files. The views themselves are in `sql/`, and load in name order."""

import glob
import re
from pathlib import Path

import duckdb

from circuitkit.files import write_text
from circuitkit.store import schemas
from circuitkit.store.folder import KINDS, Folder
from circuitkit.store.records import has_died, read_records
from circuitkit.store.results import read_footer

_TABLES = {"results": schemas.RESULTS, "prompts": schemas.PROMPTS, "manifests": schemas.MANIFESTS}
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "parquet_metadata_cache": True,
}


def connect(folder: Folder) -> duckdb.DuckDBPyConnection:
    """An in-memory database, which takes no lock, over the files that are whole at this moment."""
    connection = duckdb.connect(config=_SETTINGS)
    # In a notebook with no widgets the bar is off already, and setting it is an error.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchone() == (True,):
        connection.execute("SET enable_progress_bar = false")
    connection.execute("SET TimeZone = 'UTC'")
    records = read_records(folder)  # first, because a record is written after the files that it names
    sources = {"runs": _runs([folder.path("runs", name) for name in records])}
    for kind, schema in _TABLES.items():
        opener = read_footer if kind == "results" else None
        if paths := [path for path in folder.files(kind) if folder.open(path, opener) is not None]:
            sources[kind] = _parquet(_listed(paths))
        else:
            connection.register(f"no_{kind}", schema.empty_table())
            sources[kind] = f"SELECT *, 0 AS file FROM no_{kind}"
    connection.execute("SET VARIABLE died = $1::VARCHAR[]", [[n for n, r in records.items() if has_died(r)]])
    # Binding every view would read every file's footer many times, for views that the query never uses.
    connection.execute(re.sub(r"(?m)^(CREATE VIEW \w+)", r"\1 WITH (defer_binding)", _script(sources)))
    return connection


def write_script(folder: Folder) -> None:
    """The same views for plain DuckDB, to be run inside the store's folder."""
    sources = {kind: _parquet(f"'{kind}/*{KINDS[kind]}'") for kind in _TABLES}
    sources["runs"] = _json("'runs/*.json'")
    write_text(folder.root / "views.sql", "-- In this folder: duckdb -init views.sql\n" + _script(sources))


def _script(sources: dict[str, str]) -> str:
    stored = [f"CREATE VIEW _stored_{kind} AS {query};" for kind, query in sources.items()]
    files = sorted((Path(__file__).parent / "sql").glob("*.sql"))
    return "\n".join([*stored, *(path.read_text(encoding="utf-8") for path in files)])


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _listed(paths: list[Path]) -> str:
    return f"[{', '.join(_quoted(glob.escape(str(path))) for path in paths)}]"


def _parquet(files: str) -> str:
    return f"SELECT *, file_index AS file FROM read_parquet({files}, hive_partitioning = false)"


def _json(files: str) -> str:
    columns = ", ".join(f"{_quoted(name)}: {_quoted(kind)}" for name, kind in schemas.RUNS.items())
    options = "format = 'unstructured', hive_partitioning = false, maximum_object_size = 268435456"
    return f"SELECT * FROM read_json({files}, columns = {{{columns}}}, {options})"


def _runs(paths: list[Path]) -> str:
    if paths:
        return _json(_listed(paths))
    return f"SELECT {', '.join(f'NULL::{kind} AS {name}' for name, kind in schemas.RUNS.items())} LIMIT 0"
