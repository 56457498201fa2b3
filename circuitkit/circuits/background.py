"""A circuit's background: what is kept, but is no part of the claim. Its names may be globs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from circuitkit.circuits.circuit import Circuit, Edge, by_reader, of_nodes, pruned, unpruned
from circuitkit.circuits.names import edge_names, ends_of, is_edge, place_of, placed_name
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, Shape, members, node_of, set_of
from circuitkit.errors import InputError, shown


def is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def background_names(text: str) -> list[str]:
    """In our spelling."""
    if not is_glob(text):
        return edge_names(text) if is_edge(text) else [placed_name(text)]
    if "@" in text:
        raise InputError(f"{shown(text)}: a glob takes no position. Remove the `@`, or list the nodes.")
    return ["".join(text.lower().split())]


def _matches(name: str, glob: str) -> bool:
    """A glob that ends at a head stands for its q, k and v."""
    return is_edge(name) == is_edge(glob) and any(
        fnmatchcase(x, glob) for x in (name, name.partition("<")[0])
    )


def covered(background: Collection[str], names: Iterable[str]) -> set[str]:
    """Those of these nodes and edges that are in the background. A node brings its edges."""
    globs = [name for name in background if is_glob(name)]

    def is_listed(name: str) -> bool:
        return name in background or any(_matches(name, glob) for glob in globs)

    def is_covered(name: str) -> bool:
        nodes = ends_of(name) if is_edge(name) else [name.partition("@")[0]]
        return is_listed(name) or any(is_listed(node) for node in nodes if node not in ("input", "logits"))

    return set(filter(is_covered, names)) if background else set()


def without_globs(background: Collection[str], shape: Shape | None) -> set[str]:
    names = {name for name in background if not is_glob(name)}
    for glob in sorted(filter(is_glob, background)):
        if shape is None:
            raise InputError(
                f"this takes the model's whole list of nodes, to spell out the background {shown(glob)}. "
                "Give the graph a `model` in its file, or list its background by name."
            )
        matching = [name for name in shape.names(nodes=not is_edge(glob)) if _matches(name, glob)]
        if not matching:
            raise InputError(
                f"the background {shown(glob)} matches nothing in the model ({shape}). Write a glob such as "
                "`m*`, `a0.*` or `m*->logits`."
            )
        names.update(matching)
    return names


@dataclass(frozen=True)
class Background:
    """Fitted to a model."""

    shape: Shape
    nodes: Mapping[int, Where] = field(default_factory=dict)
    edges: frozenset[Edge] = frozenset()
    left_out: bool = False  # for a splice, which takes the claim alone, and prunes nothing

    @classmethod
    def of(cls, background: Collection[str], shape: Shape, left_out: bool = False) -> "Background":
        names, nodes = without_globs(background, shape), dict[int, Where]()
        for name, where in (place_of(name) for name in sorted(names) if not is_edge(name)):
            if INPUT < (node := shape.node(name)) < shape.logits:
                nodes[node] = nodes.get(node, NOWHERE) | where
        return cls(shape, nodes, frozenset(shape.edge(name) for name in names if is_edge(name)), left_out)

    @property
    def is_empty(self) -> bool:
        return not (self.nodes or self.edges)

    def has_edge(self, edge: Edge) -> bool:
        source, reader = edge
        return edge in self.edges or source in self.nodes or node_of(reader) in self.nodes

    def beside_nodes(self, places: Mapping[int, Where]) -> Circuit:
        if self.edges:
            raise InputError("this circuit is of nodes, and its background has edges. List nodes there.")
        if self.left_out:
            claimed = {node: where - self.nodes.get(node, NOWHERE) for node, where in places.items()}
            circuit = of_nodes(self.shape, claimed)
            return replace(circuit, nodes=circuit.nodes | (INPUT in places) << INPUT, as_listed=True)
        both = {node: where | places.get(node, NOWHERE) for node, where in self.nodes.items()}
        return of_nodes(self.shape, {**places, **both})

    def beside_edges(self, edges: Iterable[Edge]) -> Circuit:
        """One of its nodes comes with every edge between that and the circuit's other nodes."""
        if any(where != EVERYWHERE for where in self.nodes.values()):
            raise InputError("this circuit is of edges, so its background has no positions. Remove each `@`.")
        if self.left_out:
            return unpruned(self.shape, by_reader(edge for edge in edges if edge not in self.edges))
        shape, inputs, own = self.shape, by_reader([*edges, *self.edges]), set_of(self.nodes)
        present = own | set_of([INPUT, shape.logits])
        for reader, sources in inputs.items():
            present |= sources | 1 << node_of(reader)
        for node in members(present if own else 0):
            wired = present if node in self.nodes else own
            for reader in shape.readers(node):
                inputs[reader] = inputs.get(reader, 0) | wired & shape.sources(reader)
        return pruned(shape, inputs)
