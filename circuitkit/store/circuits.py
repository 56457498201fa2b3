"""A stored circuit, as a graph again."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from duckdb import DuckDBPyConnection

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.traced import Traced
from circuitkit.errors import InputError, choices, shown
from circuitkit.store.folder import Folder
from circuitkit.store.score_facts import CircuitFacts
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
        if len(set(map(_content, found))) > 1:
            places = "; ".join(", ".join(f"{key} {row[key]}" for key in where) for row in found[:10])
            raise InputError(
                f"several circuits are named {shown(name)} ({places}). Choose with --study, --model or "
                "--task."
            )
        row, facts = found[0], CircuitFacts.from_tags(found[0]["tags"])
        if row["kind"] == "edges" and row["edges"] is None:
            raise InputError(
                f"a run of format 1 did not store the edges of {shown(name)}. Run its study again."
            )
        own, names = (
            "(study, model, task, circuit) = ($1, $2, $3, $4)",
            [row["study"], row["model"], row["task"], name],
        )
        scored = rows(database, f"FROM _scored_edges WHERE {own}", *names)
        listed = row["nodes"] if row["edges"] is None else row["edges"]
        if facts.listed is not None:
            listed = facts.listed
        elif not facts.level:
            spliced = f"FROM _wanted WHERE {own} AND role = 'circuit' AND _is_splice(intervention)"
            _check_listing(row, rows(database, spliced, *names))
        return Graph(
            listed if row["edges"] is None else None,
            None if row["edges"] is None else listed,
            {edge["edge"]: edge["score"] for edge in scored},
            shape=shape_in(row),
            d_model=row["d_model"],
            groups=facts.node_groups or {},
            name=name,
            found_on=_marks(location, facts.found_on, name),
            background=(facts.background_names or "").split(),
            dictionaries=_dictionaries(location, row["run_id"], facts.dictionaries or ""),
            directions=_directions(location, facts.directions, name),
            labels=facts.labels or {},
            traced=Traced.from_data(facts.traced) if facts.traced else None,
        )

    return read(location, find, [run] if run else [])


def shape_in(row: Mapping[str, Any]) -> Shape | None:
    """Read a row of the view `_shapes`."""
    if row["irregular"]:
        return Shape.of(row["irregular"], row["parallel"])
    return row["n_layers"] and Shape(row["n_layers"], row["n_heads"], row["parallel"], row["mlps"])


def _content(row: dict[str, Any]) -> str:
    facts = CircuitFacts.from_tags(row["tags"])
    columns = [row[key] for key in ("nodes", "edges", "n_layers", "n_heads")]
    return repr([*columns, facts.listed, facts.background_names, facts.dictionaries, facts.directions])


def _check_listing(first: dict[str, Any], spliced: list[dict[str, Any]]) -> None:
    """An earlier release stored only the pruned circuit, and a splice was scored on the unpruned one."""
    has_background = CircuitFacts.from_tags(first["tags"]).background_names
    for row in spliced:
        is_other = (
            row["n_edges"] != first["n_edges"]
            if row["kind"] == "edges"
            else not has_background and row["n_nodes"] != first["n_nodes"]
        )
        if is_other:
            raise InputError(
                f"this run stored {shown(row['circuit'])} only as it is after pruning, which has another F "
                f"under {row['intervention']}. Run its study again: every result is cached."
            )


def _dictionaries(location: str, run_id: str, tag: str) -> dict[str, object]:
    """The manifest names each by its content, and the run's record says where that was."""
    pairs = [pair.split("=") for pair in tag.split()]
    sources = Folder(location).read_json("runs", run_id)["dictionaries"] if pairs else {}
    return {site: sources[identity] for site, identity in pairs}


def _marks(location: str, key: str | None, circuit: str) -> frozenset[str]:
    return frozenset(_kept(location, "marks", key, circuit)["found_on"] if key else ())


def _directions(location: str, key: str | None, circuit: str) -> object:
    return _kept(location, "graphs", key, circuit)["directions"] if key else None


def _kept(location: str, kind: str, key: str, circuit: str) -> Any:
    folder = Folder(location)
    if not (stored := folder.find(kind, key, folder.read_json)):
        raise InputError(
            f"{location}/{folder.name(kind, key)} is missing or damaged, and is part of {shown(circuit)}. "
            "Run its study again."
        )
    return stored
