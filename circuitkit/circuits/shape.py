"""A model's graph, with its nodes and readers numbered. Nothing else knows how they are numbered.

Node 0 is `input`; each layer's heads and then its MLP follow; `logits` is last. A reader is one input of a
node: a head has three, for its q, k and v. A set of nodes is an int, with bit n for node n.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from circuitkit.errors import InputError

INPUT = 0
QUERY, KEY, VALUE = HEAD_PARTS = range(3)
PART_NAMES = "qkv"


class Kind(Enum):
    INPUT = "input"
    HEAD = "head"
    MLP = "mlp"
    LOGITS = "logits"


class Node(NamedTuple):
    name: str
    kind: Kind
    layer: int  # `input` is before the first, and `logits` after the last
    head: int  # a head's number in its layer, and 0 for the other kinds
    readers: range
    n_visible: int  # it can read the sources numbered below this


def reader_of(node: int, part: int = 0) -> int:
    """Every node has room for a head's three readers. Cache keys hold these numbers, so they never change."""
    return len(HEAD_PARTS) * node + part


def node_of(reader: int) -> int:
    return reader // len(HEAD_PARTS)


def members(mask: int) -> Iterator[int]:
    while mask:
        low = mask & -mask
        yield low.bit_length() - 1
        mask ^= low


def set_of(nodes: Iterable[int]) -> int:
    """Make a set of these numbers, which is the reverse of `members`."""
    mask = 0
    for node in nodes:
        mask |= 1 << node
    return mask


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int
    parallel: bool = False
    mlps: bool = True

    def __reduce__(self) -> tuple[type, tuple[int, int, bool, bool]]:
        """A job travels to its worker without the tables."""
        return Shape, (self.n_layers, self.n_heads, self.parallel, self.mlps)

    def __str__(self) -> str:
        return (
            f"{self.n_layers} layers of {self.n_heads} heads"
            + ", parallel" * self.parallel
            + ", no MLPs" * (not self.mlps)
        )

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """List the nodes by number."""
        table = [Node("input", Kind.INPUT, -1, 0, range(0), 0)]

        def add(name: str, kind: Kind, layer: int, head: int, n_visible: int) -> None:
            first, count = reader_of(len(table)), len(HEAD_PARTS) if kind is Kind.HEAD else 1
            table.append(Node(name, kind, layer, head, range(first, first + count), n_visible))

        for layer in range(self.n_layers):
            before_layer = len(table)
            for head in range(self.n_heads):
                add(f"a{layer}.h{head}", Kind.HEAD, layer, head, before_layer)
            if self.mlps:
                add(f"m{layer}", Kind.MLP, layer, 0, before_layer if self.parallel else len(table))
        add("logits", Kind.LOGITS, self.n_layers, 0, len(table))
        return tuple(table)

    @cached_property
    def logits(self) -> int:
        """Return the last node's number, which is also the number of sources."""
        return self.head(self.n_layers, 0)

    def head(self, layer: int, head: int) -> int:
        return 1 + layer * (self.n_heads + self.mlps) + head

    def heads(self, layer: int) -> range:
        return range(self.head(layer, 0), self.mlp(layer))

    def mlp(self, layer: int) -> int:
        """Return the node after the layer's heads, which is its MLP if the model has `mlps`."""
        return self.head(layer, self.n_heads)

    def is_head(self, node: int) -> bool:
        return self.nodes[node].kind is Kind.HEAD

    def readers(self, node: int) -> range:
        return self.nodes[node].readers

    def head_and_part(self, reader: int) -> tuple[int, int]:
        """For a head's reader, return the head's number in its layer, and QUERY, KEY or VALUE."""
        node = self.nodes[node_of(reader)]
        return node.head, node.readers.index(reader)

    def n_sources(self, reader: int) -> int:
        """It can read the sources numbered below this."""
        return self.nodes[node_of(reader)].n_visible

    def sources(self, reader: int) -> int:
        """Return the set of all that it can read."""
        return (1 << self.n_sources(reader)) - 1

    @cached_property
    def all_readers(self) -> tuple[int, ...]:
        return tuple(reader for node in self.nodes for reader in node.readers)

    @cached_property
    def first_edges(self) -> tuple[int, ...]:
        """Return the number of each reader's first edge, and then the total. Edges go by reader, then
        source.
        """
        return tuple(accumulate(map(self.n_sources, self.all_readers), initial=0))

    @property
    def n_edges(self) -> int:
        return self.first_edges[-1]

    def edge_number(self, source: int, reader: int) -> int:
        return self.first_edges[bisect_left(self.all_readers, reader)] + source

    def numbered_edge(self, number: int) -> tuple[int, int]:
        """Return the source and the reader of the edge with this number."""
        place = bisect_right(self.first_edges, number) - 1
        return number - self.first_edges[place], self.all_readers[place]

    @cached_property
    def node_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)

    def reader_name(self, reader: int) -> str:
        node = self.nodes[node_of(reader)]
        if node.kind is Kind.HEAD:
            return f"{node.name}<{PART_NAMES[node.readers.index(reader)]}>"
        return node.name

    def edge_name(self, source: int, reader: int) -> str:
        return f"{self.node_names[source]}->{self.reader_name(reader)}"

    def all_edges(self) -> Iterator[tuple[int, int]]:
        return ((s, reader) for reader in self.all_readers for s in range(self.n_sources(reader)))

    def names(self, nodes: bool) -> list[str]:
        """Return all that discovery scores, in order: the heads and MLPs, or the edges."""
        return list(self.node_names[1:-1]) if nodes else [self.edge_name(*edge) for edge in self.all_edges()]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.node_names)}

    def node(self, name: str) -> int:
        if name not in self._numbers:
            raise InputError(
                f"the model has no `{name}`: its layers are 0-{self.n_layers - 1} and its heads "
                f"0-{self.n_heads - 1}. Correct the name, or use the model that the circuit was made for."
            )
        return self._numbers[name]

    def ends(self, edge: str) -> tuple[int, int]:
        """Return the source and reader of an edge's name, whether or not the one can see the other."""
        source, _, reader = edge.partition("->")
        target, _, part = reader.partition("<")
        return self.node(source), reader_of(self.node(target), PART_NAMES.index(part[0]) if part else 0)

    def edge(self, name: str) -> tuple[int, int]:
        source, reader = self.ends(name)
        if source >= self.n_sources(reader):
            raise InputError(
                f"the model ({self}) has no edge `{name}`: a node reads only what is computed before it. "
                "Remove the edge."
            )
        return source, reader
