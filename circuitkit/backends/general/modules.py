"""A model's modules by their roles, each inside a component of TransformerLens's bridge.

A component has the hook points `hook_in` and `hook_out`, and leaves the computing to the module in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from circuitkit.circuits.shape import LayerShape, Shape
from circuitkit.circuits.units import MlpUnits


class LayerModules(NamedTuple):
    """A role that the layer has no module for is None."""

    block: Any
    ln1: Any = None  # the norms before and after the heads, and before and after the MLP
    ln1_post: Any = None
    ln2: Any = None
    ln2_post: Any = None
    mixer: Any = None  # attention, or whatever mixes tokens in its place
    q: Any = None
    k: Any = None
    v: Any = None
    qkv: Any = None  # in place of those three
    head_gate: Any = None  # of each head's z
    q_norm: Any = None
    k_norm: Any = None
    o: Any = None
    mlp: Any = None
    up: Any = None  # in some gated MLPs it also computes the gate
    gate: Any = None
    down: Any = None
    experts: Any = None  # it is given the tokens, their chosen experts and their weights
    shared: Any = None
    shared_gate: Any = None  # its sigmoid multiplies the shared expert


class DescribedLayer(NamedTuple):
    modules: LayerModules
    shape: LayerShape
    d_head: int
    units: MlpUnits


@dataclass(frozen=True)
class ModelModules:
    model: Any  # Hugging Face's
    embed: Any
    has_position_table: bool
    layers: Sequence[DescribedLayer]
    ln_final: Any
    unembed: Any
    parallel: bool
    fused_columns: Sequence[Tensor]  # where q, k and v each are in the output of `qkv`
    longest_short: int | None  # as in `Network`

    @property
    def shape(self) -> Shape:
        return Shape.of([layer.shape for layer in self.layers], self.parallel)


def bare(component: Any) -> Any:
    """Return the model's own module."""
    while (inner := component._modules.get("_original_component")) is not None:
        component = inner
    return component
