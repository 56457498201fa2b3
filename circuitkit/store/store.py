"""`Store`: SQL over a folder of results."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from circuitkit.errors import InputError
from circuitkit.interrupts import interruptible
from circuitkit.store import upkeep
from circuitkit.store.folder import Folder
from circuitkit.store.views import connect

T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any] | None


class Store:
    """A store that a study has written. Each query sees the files as they are when it starts."""

    def __init__(self, path: str | PathLike[str] = "results") -> None:
        self.path = Path(path).expanduser().absolute()
        self._folder = Folder(self.path)
        if not self._folder.exists():
            raise InputError(f"there is no store in {self.path}. Run a study first, or name its `--store`.")

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def sql(self, query: str, parameters: Parameters = None) -> duckdb.DuckDBPyRelation:
        """Run a query. The result prints as a table, and has `fetchall()`, `df()` and `to_arrow_table()`."""

        def fetch(database: duckdb.DuckDBPyConnection) -> Any:
            if (result := database.sql(query, params=parameters)) is None:
                raise InputError("the query gives no table, and nothing outlives it. End it with a SELECT.")
            return result.to_arrow_table()

        return duckdb.from_arrow(read(self, fetch))

    def compact(self) -> tuple[int, int]:
        """Merge small result files. Returns how many there were, and are."""
        return upkeep.compact(self._folder)

    def clean(self) -> int:
        """Delete cached activations and abandoned temporary files, never a result. Returns bytes freed."""
        return upkeep.clean(self._folder)


def read(store: Store, queries: Callable[[duckdb.DuckDBPyConnection], T], run_id: str | None = None) -> T:
    """Run `queries` on one view of the store; with `run_id`, the views show that run."""
    folder = Folder(store.path)
    while True:
        listed = set(folder.files("results"))
        try:
            with interruptible(), connect(folder) as database:
                database.execute("SET VARIABLE run_id = $1::VARCHAR", [run_id])
                return queries(database)
        except duckdb.IOException:
            if listed <= set(folder.files("results")):  # else a compaction replaced files under the query
                raise


def rows(database: duckdb.DuckDBPyConnection, query: str, *parameters: object) -> list[dict[str, Any]]:
    cursor = database.execute(query, parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]
