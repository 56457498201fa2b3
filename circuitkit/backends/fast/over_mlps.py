"""Circuits that are every MLP, with heads at a few positions, as the published IOI circuit is.

Only heads mix tokens, so at all other positions such a circuit computes what the MLPs do alone. That run is
made once, and is the base. Each circuit's MLPs then run only where some head is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.needed import FEWEST_OVER_MLPS, positions_of_heads
from circuitkit.circuits.positions import END, Where
from circuitkit.circuits.shape import members
from circuitkit.engine import dense
from circuitkit.engine.components import Activations
from circuitkit.engine.edits import Edit, Hook
from circuitkit.engine.layout import Layout
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacement, Replacer

LARGEST_SHARE = 0.5  # of a prompt's tokens that may have heads


def with_placed_mlps(circuits: Sequence[Circuit], lengths: Sequence[int]) -> list[Circuit] | None:
    """Return the circuits as they are to run on `MlpsAlone`, if all are of this kind and that pays."""
    wheres = [where for circuit in circuits if (where := positions_of_heads(circuit))]
    if len(wheres) < max(len(circuits), FEWEST_OVER_MLPS):
        return None
    where = reduce(Where.covering, wheres, END)
    if len(where.positions) > LARGEST_SHARE * sum(lengths) / len(lengths):
        return None
    return [
        replace(x, places={node: x.places.get(node, where) for node in members(x.nodes)}) for x in circuits
    ]


@dataclass(frozen=True)
class MlpsAlone(Replacer):
    """Its run has the clean input and live MLPs. Only the heads are replaced."""

    def run(self, model: Network, layout: Layout) -> Replacement:
        layers = super().run(model, layout).layers

        @lru_cache(maxsize=1)
        def replaced(layer: int) -> Activations:
            """The layers are asked for in order."""
            return next(layers)

        def edits(layer: int) -> list[Edit]:
            return [
                Edit(layer, Hook.Z, lambda live: replaced(layer).raw_z),
                Edit(layer, Hook.Z_NORMED, lambda live: replaced(layer).z),
            ]

        embedded, every = model.embed(layout.clean), range(len(model.layers))
        run = dense.forward(model, embedded, layout, [edit for layer in every for edit in edits(layer)])
        return Replacement(embedded, run, None)
