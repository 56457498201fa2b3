"""A model's graph, with its nodes and readers numbered. Nothing else knows how they are numbered.

Node 0 is `input`; each layer's heads and then its MLP follow; `logits` is last. A reader is one input of a
node: a head has three, for its q, k and v, or one if it has no such parts. A set of nodes is an int,
with bit n for node n.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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


class LayerShape(NamedTuple):
    n_heads: int  # 0 if nothing in the layer mixes tokens
    has_qkv: bool = True  # if not, each head has one reader
    has_mlp: bool = True


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int  # the most that a layer has
    parallel: bool = False
    mlps: bool = True  # whether any layer has one
    irregular: tuple[LayerShape, ...] = ()  # every layer, unless the fields above say it all

    @classmethod
    def of(cls, layers: Sequence[Sequence[int]], parallel: bool) -> "Shape":
        """Each layer is a `LayerShape`, or the three numbers that a file has for one."""
        own = tuple(LayerShape(n_heads, bool(qkv), bool(mlp)) for n_heads, qkv, mlp in layers)
        regular = cls(len(own), max(x.n_heads for x in own), parallel, any(x.has_mlp for x in own))
        return regular if own == regular.layers else replace(regular, irregular=own)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A job travels to its worker without the tables."""
        return Shape, (self.n_layers, self.n_heads, self.parallel, self.mlps, self.irregular)

    def __str__(self) -> str:
        most = "up to " * any(layer.n_heads < self.n_heads for layer in self.layers)
        return (
            f"{self.n_layers} layers of {most}{self.n_heads} heads"
            + ", parallel" * self.parallel
            + ", no MLPs" * (not self.mlps)
        )

    @cached_property
    def layers(self) -> tuple[LayerShape, ...]:
        return self.irregular or (LayerShape(self.n_heads, True, self.mlps),) * self.n_layers

    def irregular_as_data(self) -> list[list[int]] | None:
        return [list(map(int, layer)) for layer in self.irregular] or None

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """List the nodes by number."""
        table = [Node("input", Kind.INPUT, -1, 0, range(0), 0)]

        def add(name: str, kind: Kind, layer: int, head: int, n_visible: int) -> None:
            has_qkv = kind is Kind.HEAD and self.layers[layer].has_qkv
            first, count = reader_of(len(table)), len(HEAD_PARTS) if has_qkv else 1
            table.append(Node(name, kind, layer, head, range(first, first + count), n_visible))

        for layer, (n_heads, _, has_mlp) in enumerate(self.layers):
            before_layer = len(table)
            for head in range(n_heads):
                add(f"a{layer}.h{head}", Kind.HEAD, layer, head, before_layer)
            if has_mlp:
                add(f"m{layer}", Kind.MLP, layer, 0, before_layer if self.parallel else len(table))
        add("logits", Kind.LOGITS, self.n_layers, 0, len(table))
        return tuple(table)

    @cached_property
    def _first_nodes(self) -> tuple[int, ...]:
        return tuple(accumulate((layer.n_heads + layer.has_mlp for layer in self.layers), initial=1))

    @cached_property
    def logits(self) -> int:
        """Return the last node's number, which is also the number of sources."""
        return self._first_nodes[-1]

    def head(self, layer: int, head: int) -> int:
        return self._first_nodes[layer] + head

    def heads(self, layer: int) -> range:
        return range(self.head(layer, 0), self.mlp(layer))

    def mlp(self, layer: int) -> int:
        """Return the node after the layer's heads, which is its MLP if it has one."""
        return self.head(layer, self.layers[layer].n_heads)

    def has_mlp(self, layer: int) -> bool:
        return self.layers[layer].has_mlp

    def has_qkv(self, node: int) -> bool:
        return len(self.nodes[node].readers) > 1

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
        if self.has_qkv(node_of(reader)):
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
                f"the model has no `{name}`: {self._what_it_has(name)}. Correct the name, or use the model "
                "that the circuit was made for."
            )
        return self._numbers[name]

    def _what_it_has(self, name: str) -> str:
        number = name[1:].partition(".")[0]
        if not (self.irregular and number.isdecimal() and int(number) < self.n_layers):
            return f"its layers are 0-{self.n_layers - 1} and its heads 0-{self.n_heads - 1}"
        n_heads, _, has_mlp = self.layers[int(number)]
        heads = f"the heads 0-{n_heads - 1}" if n_heads else "no heads"
        return f"layer {number} has {heads} and {'an' if has_mlp else 'no'} MLP"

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
