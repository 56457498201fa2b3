"""A model's graph, with its nodes and readers numbered.

Node 0 is `input`; each layer's heads and then its MLP follow; `logits` is last. Reader `3 * node + i`
is a head's q, k or v, or (i = 0) the one input of an MLP or of the logits. A set of nodes is an int,
with bit n for node n.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from circuitkit.errors import InputError


def members(mask: int) -> Iterator[int]:
    while mask:
        low = mask & -mask
        yield low.bit_length() - 1
        mask ^= low


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int
    parallel: bool = False
    mlps: bool = True

    def __str__(self) -> str:
        return (
            f"{self.n_layers} layers of {self.n_heads} heads"
            + ", parallel" * self.parallel
            + ", no MLPs" * (not self.mlps)
        )

    @cached_property
    def stride(self) -> int:
        """The nodes of a layer."""
        return self.n_heads + self.mlps

    @cached_property
    def logits(self) -> int:
        """The last node's number, which is also the number of sources."""
        return 1 + self.n_layers * self.stride

    def head(self, layer: int, head: int) -> int:
        return 1 + layer * self.stride + head

    def heads(self, layer: int) -> range:
        return range(self.head(layer, 0), self.mlp(layer))

    def mlp(self, layer: int) -> int:
        """The node after the layer's heads, which is its MLP if the model has `mlps`."""
        return self.head(layer, self.n_heads)

    def is_head(self, node: int) -> bool:
        return 0 < node < self.logits and (node - 1) % self.stride < self.n_heads

    def readers(self, node: int) -> range:
        return range(3 * node, 3 * node + (3 if self.is_head(node) else 1))

    def n_visible(self, node: int) -> int:
        """A node can read the sources numbered below this."""
        if node == 0 or not (self.parallel or self.is_head(node)):
            return node
        return node - (node - 1) % self.stride

    def visible(self, node: int) -> int:
        return (1 << self.n_visible(node)) - 1

    @cached_property
    def all_readers(self) -> tuple[int, ...]:
        return tuple(reader for node in range(1, self.logits + 1) for reader in self.readers(node))

    @cached_property
    def n_edges(self) -> int:
        return sum(self.n_visible(reader // 3) for reader in self.all_readers)

    @cached_property
    def node_names(self) -> tuple[str, ...]:
        names = ["input"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.h{head}" for head in range(self.n_heads)), *[f"m{layer}"] * self.mlps]
        return (*names, "logits")

    def reader_name(self, reader: int) -> str:
        node, kind = divmod(reader, 3)
        return self.node_names[node] + (f"<{'qkv'[kind]}>" if self.is_head(node) else "")

    def edge_name(self, source: int, reader: int) -> str:
        return f"{self.node_names[source]}->{self.reader_name(reader)}"

    def all_edges(self) -> Iterator[tuple[int, int]]:
        return ((s, reader) for reader in self.all_readers for s in range(self.n_visible(reader // 3)))

    def names(self, nodes: bool) -> list[str]:
        """All that discovery scores, in order: the heads and MLPs, or the edges."""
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
        """The source and reader of an edge's name, whether or not the one can see the other."""
        source, _, reader = edge.partition("->")
        target, _, kind = reader.partition("<")
        return self.node(source), 3 * self.node(target) + ("qkv".index(kind[0]) if kind else 0)

    def edge(self, name: str) -> tuple[int, int]:
        source, reader = self.ends(name)
        if source >= self.n_visible(reader // 3):
            raise InputError(
                f"the model ({self}) has no edge `{name}`: a node reads only what is computed before it. "
                "Remove the edge."
            )
        return source, reader
