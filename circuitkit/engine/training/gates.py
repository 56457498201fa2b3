"""What a mask has gates on. Gates are numbered as `Shape.names` lists their edges or nodes."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import complement, empty
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE
from circuitkit.circuits.shape import INPUT, set_of
from circuitkit.engine import memory
from circuitkit.engine.gated import edges, nodes
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.layout import indices
from circuitkit.engine.weights import Weights

FinalStream = Callable[[GatedBatch], Tensor]


class Gates(Protocol):
    free: Tensor  # [name]: whether it is outside the background

    def wire(self, names: Sequence[int], gates: Tensor, length: int) -> tuple[FinalStream, int]:
        """The pass in which these names have these gates and the others are shut, and its floats a row."""


class EdgeGates:
    def __init__(self, weights: Weights, background: Background) -> None:
        """For a splice, the background is `left_out`, and an open gate replaces its edge."""
        self.weights, self.background, self.edges = weights, background, list(weights.shape.all_edges())
        self.free = torch.tensor([not background.has_edge(edge) for edge in self.edges])
        self._whole = edges.Wiring(weights, complement(empty(weights.shape))) if background.left_out else None

    def wire(self, names: Sequence[int], gates: Tensor, length: int) -> tuple[FinalStream, int]:
        weights, own = self.weights, [self.edges[name] for name in names]
        wiring = self._whole or edges.Wiring(weights, self.background.beside_edges(own))
        places = {edge: place for place, edge in enumerate(wiring.circuit.edge_list())}
        wired = [number for number, edge in enumerate(own) if edge in places]  # the others are pruned
        picks, targets = (indices(x, weights.device) for x in (wired, [places[own[n]] for n in wired]))
        others = gates.new_full([len(places)], self.background.left_out)
        if not (self.background.is_empty or self._whole):  # it is wired only to the nodes of open gates
            opened = [edge for edge, gate in zip(own, gates.tolist(), strict=True) if gate > 0]
            held = self.background.beside_edges(opened).edge_list()
            others[indices([places[edge] for edge in held], weights.device)] = 1

        def final_stream(batch: GatedBatch) -> Tensor:
            every = others.index_copy(0, targets, 1 - gates[picks] if self._whole else gates[picks])
            by_row = every.expand(batch.layout.n_live, -1)
            return edges.final_stream(weights, wiring, batch, by_row, prunes=not self._whole)

        return final_stream, memory.gated_floats(weights.sizes, length, wiring.circuit.n_nodes)


class NodeGates:
    def __init__(self, weights: Weights, background: Background) -> None:
        self.weights, self.background = weights, background
        self.free = torch.tensor([node not in background.nodes for node in range(1, weights.shape.logits)])

    def wire(self, names: Sequence[int], gates: Tensor, length: int) -> tuple[FinalStream, int]:
        weights, is_splice, own = self.weights, self.background.left_out, [1 + name for name in names]
        sources = range(weights.shape.logits)
        held = {INPUT: EVERYWHERE, **self.background.nodes}
        places = [EVERYWHERE if is_splice else held.get(node, NOWHERE) for node in sources]
        computed = set_of(sources if is_splice else [*own, *held])

        def final_stream(batch: GatedBatch) -> Tensor:
            every = batch.layout.marks(places).to(gates.dtype)
            every[:, indices(own, weights.device)] = 1 - gates if is_splice else gates
            return nodes.final_stream(weights, batch, computed, every)

        return final_stream, memory.gated_floats(weights.sizes, length, 0)
