"""A claim of heads and MLPs."""

import random
from collections.abc import Collection, Sequence
from functools import cached_property

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims.claim import Claim, Placed, nodes_without
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import INPUT, members


class NodeClaim(Claim[Placed]):
    @cached_property
    def parts(self) -> list[Placed]:
        return [Placed(node, where) for node, where in self.places.items()]

    @cached_property
    def possible(self) -> list[Placed]:
        inner = range(INPUT + 1, self.shape.logits)
        return [Placed(node, EVERYWHERE) for node in inner if node not in self.background.nodes]

    @property
    def n_background(self) -> int:
        return len(self.background.nodes)

    @cached_property
    def places(self) -> dict[int, Where]:
        claimed = {
            node: self.circuit.places.get(node, EVERYWHERE) - self.background.nodes.get(node, NOWHERE)
            for node in members(self.circuit.nodes)
        }
        return {node: where for node, where in claimed.items() if where != NOWHERE}

    def name(self, part: Placed) -> str:
        return self.node_name(part.node)

    def is_in_first_layer(self, part: Placed) -> bool:
        return self.shape.nodes[part.node].layer == 0

    def keeping(self, parts: Collection[Placed]) -> Circuit:
        return self.background.beside_nodes(dict(parts))

    def model_without(self, parts: Collection[Placed]) -> Circuit:
        return nodes_without(self.shape, parts)

    def model_without_anywhere(self) -> Circuit:
        return self.model_without([Placed(node, EVERYWHERE) for node in self.places])

    def without_nodes(self, nodes: Collection[int]) -> Circuit:
        return self.keeping([part for part in self.parts if part.node not in nodes])

    def drawn(self, rng: random.Random, kept: Sequence[Placed] = (), apart: bool = False) -> list[Placed]:
        """Draw as many heads and MLPs, with the same positions. Where one kind runs out, the other fills
        in.
        """
        taken, chosen, is_head = dict(self.parts if apart else kept), list(kept), self.shape.is_head
        unfilled: list[Where] = []
        for heads in (True, False):
            places = [p.where for p in self.parts if is_head(p.node) == heads and p not in kept]
            pool = [p.node for p in self.possible if is_head(p.node) == heads and p.node not in taken]
            chosen += map(Placed, rng.sample(pool, min(len(places), len(pool))), places)
            unfilled += places[len(pool) :]
        taken.update(chosen)
        pool = [p.node for p in self.possible if p.node not in taken]
        return [*chosen, *map(Placed, rng.sample(pool, min(len(unfilled), len(pool))), unfilled)]

    def drawn_of_size(self, rng: random.Random, size: int) -> list[Placed]:
        return rng.sample(self.possible, size)
