"""A stored circuit, as a graph again."""

from collections.abc import Mapping
from os import PathLike

from duckdb import DuckDBPyConnection

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError, choices, shown
from circuitkit.store.folder import Folder
from circuitkit.store.store import Store, read, rows


def stored_circuit(
    store: str | PathLike[str], name: str, where: Mapping[str, str | None], run: str | None
) -> Graph:
    """`where` may give its study, model and task."""

    location = Store(store).location

    def find(database: DuckDBPyConnection) -> Graph:
        found = rows(
            database, "FROM _circuits LEFT JOIN _shapes USING (study, model) WHERE circuit = $1", name
        )
        found = [row for row in found if all(value in (None, row[key]) for key, value in where.items())]
        if not found:
            known = [
                row["circuit"] for row in rows(database, "SELECT DISTINCT circuit FROM circuits LIMIT 1000")
            ]
            hint = "Check its study, model and task." if name in known else choices(name, known)
            raise InputError(f"the store has no such circuit {shown(name)}. {hint[:300]}")
        if len({repr([row[key] for key in ("nodes", "edges", "n_layers", "n_heads")]) for row in found}) > 1:
            places = "; ".join(", ".join(f"{key} {row[key]}" for key in where) for row in found[:10])
            raise InputError(
                f"several circuits are named {shown(name)} ({places}). Choose with --study, --model or "
                "--task."
            )
        row = found[0]
        if row["kind"] == "edges" and row["edges"] is None:
            raise InputError(
                f"a run of format 1 did not store the edges of {shown(name)}. Run its study again."
            )
        query = "FROM edges WHERE (study, model, task, circuit) = ($1, $2, $3, $4) AND score IS NOT NULL"
        scored = rows(database, query, row["study"], row["model"], row["task"], name)
        return Graph(
            row["nodes"] if row["edges"] is None else None,
            row["edges"],
            {edge["edge"]: edge["score"] for edge in scored},
            shape=row["n_layers"] and Shape(row["n_layers"], row["n_heads"], row["parallel"], row["mlps"]),
            d_model=row["d_model"],
            name=name,
            found_on=_marks(location, row["tags"].get("found_on"), name),
            background=row["tags"].get("background_names", "").split(),
            dictionaries=_dictionaries(location, row["run_id"], row["tags"].get("dictionaries", "")),
        )

    return read(location, find, [run] if run else [])


def _dictionaries(location: str, run_id: str, tag: str) -> dict[str, object]:
    """The manifest names each by its content, and the run's record says where that was."""
    pairs = [pair.split("=") for pair in tag.split()]
    sources = Folder(location).read_json("runs", run_id)["dictionaries"] if pairs else {}
    return {site: sources[identity] for site, identity in pairs}


def _marks(location: str, key: str | None, circuit: str) -> frozenset[str]:
    if key is None:
        return frozenset()
    folder = Folder(location)
    if not (stored := folder.find("marks", key, folder.read_json)):
        raise InputError(
            f"{location}/{folder.name('marks', key)} is missing or damaged, and says what {shown(circuit)} "
            "was found on. Run its study again."
        )
    return frozenset(stored["found_on"])
