"""`Store`: SQL over a folder or a bucket of results."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from circuitkit.errors import InputError
from circuitkit.interrupts import interruptible
from circuitkit.store import upkeep
from circuitkit.store.folder import Folder
from circuitkit.store.migrations import audits
from circuitkit.store.places import resolve
from circuitkit.store.records import Fields
from circuitkit.store.snapshot import SOURCES, Snapshot, snapshot
from circuitkit.store.views import connect, names_used, set_up

T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any] | None


class Store:
    """A store that a study has written. Each query sees the files as they are when it starts."""

    def __init__(self, path: str | PathLike[str] = "results") -> None:
        self.location = resolve(path)
        self.path = self.location if "://" in self.location else Path(self.location)
        if not Folder(self.location).version():
            raise InputError(
                f"there is no store in {self.location}. Run a study first, or give `--store` its folder or "
                "its study file."
            )

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def sql(
        self, query: str, parameters: Parameters = None, run_id: str | None = None
    ) -> duckdb.DuckDBPyRelation:
        """Run a query. The result prints as a table, and has `fetchall()`, `df()` and `to_arrow_table()`.

        With `run_id`, the views show that run in place of each study's latest.
        """

        def fetch(database: duckdb.DuckDBPyConnection) -> Any:
            if (result := database.sql(query, params=parameters)) is None:
                raise InputError("the query gives no table, and nothing outlives it. End it with a SELECT.")
            return result.to_arrow_table()

        table = read(self.location, fetch, [run_id] if run_id else [], query=query)
        set_up(holder := _holder().cursor())
        return holder.from_arrow(table)

    def compact(self) -> tuple[int, int]:
        """Merge small result files. Returns how many there were, and are."""
        return upkeep.compact(Folder(self.location, repair=True))

    def clean(self) -> int:
        """Delete cached activations and abandoned temporary files, never a result. Returns bytes freed."""
        return upkeep.clean(Folder(self.location))


@cache
def _holder() -> duckdb.DuckDBPyConnection:
    """Return a connection that holds results, in UTC whatever the caller's own connection is set to."""
    return duckdb.connect()


def read(
    location: str | None,
    queries: Callable[[duckdb.DuckDBPyConnection], T],
    run_ids: Sequence[str] = (),
    pending: Fields | None = None,
    query: str | None = None,
) -> T:
    """Run `queries` on one view of a store, or with no location on empty views.

    The views show `run_ids`, or each study's latest run. `pending` is a record that is about to be written.
    """
    while True:
        with interruptible():
            seen = (
                _files_for(Folder(location), run_ids, pending, query)
                if location
                else Snapshot([], [], {}, {})
            )
            database = connect(seen, bool(run_ids), query)
            try:
                with database.connection:
                    return queries(database.connection)
            except duckdb.Error as error:
                for table, fault in database.faults.items():
                    if table in str(error):
                        raise InputError(fault) from None
                if all(path.exists() for path in database.paths):
                    raise  # else a compaction or a removal took files from under the query


def _files_for(folder: Folder, run_ids: Sequence[str], pending: Fields | None, query: str | None) -> Snapshot:
    named = names_used(query)
    seen = snapshot(folder, run_ids, pending, [source for source in SOURCES if f"_stored_{source}" in named])
    if "audit" in named:
        earlier = {run["manifest"]: run for run in seen.shown if run is not pending and run.get("manifest")}
        seen.paths["manifests"] += filter(
            None, (audits.findings_file(folder, run) for run in earlier.values())
        )
    return seen


def rows(database: duckdb.DuckDBPyConnection, query: str, *parameters: object) -> list[dict[str, Any]]:
    cursor = database.execute(query, parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]
