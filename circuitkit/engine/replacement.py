"""What stands in for each output outside the circuit: the run in which everything is replaced."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from circuitkit.engine import dense, ops
from circuitkit.engine.dense import Layer
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.means import Means, widths
from circuitkit.engine.weights import Attention, Weights


@dataclass(frozen=True)
class Intervention:
    name: str  # patching, zero, mean or mean-positional
    means: Means | None = None
    process_weights: bool = True  # whether `zero` spares a head's constant part


@dataclass(frozen=True)
class Replacement:
    embedded: Tensor  # [row, d_model]
    layers: list[Layer]


def replacement(weights: Weights, layout: Layout, intervention: Intervention) -> Replacement:
    if intervention.name == "patching":
        embedded = ops.embed(weights, layout.corrupt)
        return Replacement(embedded, list(dense.forward(weights, embedded, layout)))
    if intervention.name == "zero":
        zero = torch.zeros(weights.d_model, dtype=weights.dtype, device=weights.device)
        zero = zero.expand(layout.n_rows, -1)
        zs = (_zero_z(block.attention, intervention.process_weights) for block in weights.blocks)
        expanded = (z[:, None].expand(-1, layout.n_rows, -1) for z in zs)
        return _assemble(weights, layout, zero, ((z, z, zero) for z in expanded))
    if intervention.means is None:
        raise ValueError(f"The intervention {intervention.name!r} needs means.")
    slots = intervention.means.slots(layout, positional=intervention.name == "mean-positional")
    parts = (part[slots] for part in intervention.means.table.split(widths(weights), dim=1))
    embedded = next(parts)

    def heads() -> Tensor:
        return next(parts).unflatten(1, (-1, weights.d_head)).transpose(0, 1).contiguous()

    outputs = ((z := heads(), heads() if weights.coupled else z, next(parts)) for _ in weights.blocks)
    return _assemble(weights, layout, embedded, outputs)


def _zero_z(attention: Attention, process_weights: bool) -> Tensor:
    """[head, d_head]. Attention weights sum to 1, so a constant in v passes to z unchanged."""
    heads = range(len(attention.w_out))
    values = indices([attention.projection(2, head) for head in heads], attention.w_out.device)
    constant = attention.b_qkv[values]
    if attention.norm.bias is not None:
        constant = constant + attention.w_qkv[values].to(constant.dtype) @ attention.norm.bias
    return constant if process_weights else torch.zeros_like(constant)


def _assemble(
    weights: Weights, layout: Layout, embedded: Tensor, outputs: Iterable[tuple[Tensor, Tensor, Tensor]]
) -> Replacement:
    """Add up given (z, raw z, MLP output) for each layer into the streams that readers start from."""
    stream = ops.with_positions(weights, embedded, layout)
    layers = []
    for block, (z, raw_z, mlp_out) in zip(weights.blocks, outputs, strict=True):
        middle = ops.add_attention(block.attention, stream, ops.sum_heads(block.attention, z))
        qkv = ops.project_all(block.attention, stream)
        layers.append(
            Layer(stream, qkv, raw_z, z, stream if weights.parallel else middle, mlp_out, middle + mlp_out)
        )
        stream = layers[-1].out
    return Replacement(embedded, layers)
