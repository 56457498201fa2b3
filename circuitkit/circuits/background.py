"""A circuit's background: what is kept, but is no part of the claim. Its names may be globs."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product

from circuitkit.circuits.circuit import Circuit, Edge, by_reader, of_nodes, pruned, unpruned
from circuitkit.circuits.names import edge_names, ends_of, is_edge, is_unit, owner_of, placed_name, places_of
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, Shape, members, node_of, set_of
from circuitkit.circuits.units import (
    EVERY_MLP,
    Dictionary,
    Unit,
    UnitGroup,
    Units,
    UnitSpace,
    at_each_site,
    grouped,
)
from circuitkit.errors import InputError, shown


def is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def background_names(text: str) -> list[str]:
    """Return the background's names in our spelling."""
    if is_edge(text) and "@" in text:
        raise InputError(f"{shown(text)}: an edge of the background takes no position. Remove the `@`.")
    if not is_glob(text):
        return edge_names(text) if is_edge(text) else [placed_name(text)]
    if "@" in text:
        raise InputError(f"{shown(text)}: a glob takes no position. Remove the `@`, or list the nodes.")
    return ["".join(text.lower().split())]


def _matches(name: str, glob: str) -> bool:
    """A glob that ends at a head stands for its q, k and v. Of the units, it matches only errors, by name."""
    if is_edge(name) != is_edge(glob) or (is_unit(name) and not glob.endswith("error")):
        return False
    return any(fnmatchcase(x, glob) for x in (name, name.partition("<")[0]))


def covered(background: Collection[str], names: Iterable[str]) -> set[str]:
    """Return those of these names that are in the background. A node brings its edges, or its units."""
    globs = [name for name in background if is_glob(name)]

    def is_listed(name: str) -> bool:
        return name in background or any(_matches(name, glob) for glob in globs)

    def is_covered(name: str) -> bool:
        whole = name.partition("@")[0]
        nodes = ends_of(name) if is_edge(name) else [owner_of(whole)]
        return any(is_listed(x) for x in {name, whole, *nodes} - {"input", "logits"})

    return set(filter(is_covered, names)) if background else set()


def needs_model(glob: str) -> InputError:
    return InputError(
        f"this takes the model's whole list of nodes, to spell out the background {shown(glob)}. "
        "Give the graph a `model` in its file, or list its background by name."
    )


def _is_within(glob: str, other: str) -> bool:
    """Say whether `other` surely matches every node that `glob` does. If it may match only some, refuse."""
    if glob.endswith("error") != other.endswith("error"):
        return False
    if glob == other or (not re.search(r"[?\[]", glob + other) and fnmatchcase(glob, other)):
        return True
    ours, theirs = (re.split(r"[*?\[]", text)[0] for text in (glob, other))
    if ours.startswith(theirs) or theirs.startswith(ours):
        raise needs_model(glob)
    return False


def shared_globs(first: set[str], second: set[str]) -> set[str]:
    """Return globs for the nodes that both sets match."""
    pairs = (sorted(pair, key=len, reverse=True) for pair in product(first, second))
    return {narrow for narrow, wide in pairs if _is_within(narrow, wide)}


def remaining_globs(first: set[str], second: set[str]) -> set[str]:
    """Return globs for the nodes that only the first set matches."""
    return {glob for glob in first - second if not any(_is_within(glob, other) for other in sorted(second))}


def without_globs(background: Collection[str], shape: Shape | None, sites: Iterable[str] = ()) -> set[str]:
    """Spell out every glob. `sites` are those that have a dictionary."""
    if shape and EVERY_MLP in (sites := list(sites)):
        sites = at_each_site(dict.fromkeys(sites, Dictionary()), shape)
    errors = [f"{site}.error" for site in sites]
    names = {name for name in background if not is_glob(name)}
    for glob in sorted(filter(is_glob, background)):
        if shape is None:
            raise needs_model(glob)
        if is_edge(glob):
            matching = _matching_edges(shape, glob)
        else:
            matching = [name for name in (*shape.node_names[1:-1], *errors) if _matches(name, glob)]
        if not matching:
            raise InputError(
                f"the background {shown(glob)} matches nothing in the model ({shape}). Write a glob such as "
                "`m*`, `a0.*` or `m*->logits`."
            )
        names.update(matching)
    return names


def _matching_edges(shape: Shape, glob: str) -> list[str]:
    """Match the two ends apart, so that the model's other edges are never named."""
    before, _, after = glob.partition("->")
    sources = [node for node, name in enumerate(shape.node_names) if fnmatchcase(name, before)]
    readers = [reader for reader in shape.all_readers if _matches(shape.reader_name(reader), after)]
    return [shape.edge_name(s, reader) for reader in readers for s in sources if s < shape.n_sources(reader)]


@dataclass(frozen=True)
class Background:
    """Fitted to a model."""

    shape: Shape
    nodes: Mapping[int, Where] = field(default_factory=dict)
    edges: frozenset[Edge] = frozenset()
    left_out: bool = False  # for a splice, which takes the claim alone, and prunes nothing
    space: UnitSpace | None = None  # where the circuit may have units
    units: Mapping[Unit, Where] = field(default_factory=dict)

    @classmethod
    def of(
        cls, background: Collection[str], shape: Shape, left_out: bool = False, space: UnitSpace | None = None
    ) -> "Background":
        space = space or UnitSpace(shape)
        names = without_globs(background, shape, (site.name for site in space.dictionary_sites))
        nodes, units = numbered(space, sorted(name for name in names if not is_edge(name)))
        inner = {node: where for node, where in nodes.items() if INPUT < node < shape.logits}
        edges = frozenset(shape.edge(name) for name in names if is_edge(name))
        return cls(shape, inner, edges, left_out, space, units)

    @property
    def is_empty(self) -> bool:
        return not (self.nodes or self.edges or self.units or (self.space and self.space.dictionary_sites))

    def has_edge(self, edge: Edge) -> bool:
        source, reader = edge
        return edge in self.edges or source in self.nodes or node_of(reader) in self.nodes

    def beside_nodes(self, places: Mapping[int, Where], units: Iterable[UnitGroup] = ()) -> Circuit:
        if self.edges:
            raise InputError("this circuit is of nodes, and its background has edges. List nodes there.")
        space = self.space or UnitSpace(self.shape)
        if self.left_out:
            claimed = {node: where - self.nodes.get(node, NOWHERE) for node, where in places.items()}
            circuit = of_nodes(self.shape, claimed, Units.of(space, units))
            return replace(circuit, nodes=circuit.nodes | (INPUT in places) << INPUT, as_listed=True)
        both = {node: where | places.get(node, NOWHERE) for node, where in self.nodes.items()}
        return of_nodes(self.shape, {**places, **both}, Units.of(space, [*units, *grouped(self.units)]))

    def beside_named_edges(self, names: Iterable[str]) -> Circuit:
        edges = {self.shape.edge(name): where for name, where in places_of(names).items()}
        return self.beside_edges(edges, edges)

    def beside_edges(self, edges: Iterable[Edge], places: Mapping[Edge, Where] | None = None) -> Circuit:
        """One of its nodes comes with every edge between that and the circuit's other nodes."""
        if any(where != EVERYWHERE for where in self.nodes.values()):
            raise InputError("this circuit is of edges, so its background has no positions. Remove each `@`.")
        if self.units or (self.space and self.space.dictionary_sites):
            raise InputError(
                "neurons, experts and features belong to node circuits. Remove them, or list nodes."
            )
        places = places or {}
        if self.left_out:
            return unpruned(self.shape, by_reader(edge for edge in edges if edge not in self.edges)).at(
                places
            )
        shape, inputs, own = self.shape, by_reader([*edges, *self.edges]), set_of(self.nodes)
        present = own | set_of([INPUT, shape.logits])
        for reader, sources in inputs.items():
            present |= sources | 1 << node_of(reader)
        for node in members(present if own else 0):
            wired = present if node in self.nodes else own
            for reader in shape.readers(node):
                inputs[reader] = inputs.get(reader, 0) | wired & shape.sources(reader)
        return pruned(shape, inputs).at({edge: x for edge, x in places.items() if not self.has_edge(edge)})


def numbered(space: UnitSpace, names: Iterable[str]) -> tuple[dict[int, Where], dict[Unit, Where]]:
    """Return where these nodes and units are listed."""
    places = places_of(names).items()
    nodes = {space.shape.node(name): where for name, where in places if not is_unit(name)}
    units: dict[Unit, Where] = {}
    for name, where in places:
        for unit in space.units_named(name) if is_unit(name) else ():
            units[unit] = units[unit] | where if unit in units else where
    return nodes, units
