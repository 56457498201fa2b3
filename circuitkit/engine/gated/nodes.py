"""The gated pass over nodes. All readers then read one stream, so it is much like the model's own pass."""

import torch
from torch import Tensor

from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import INPUT, set_of
from circuitkit.engine import ops
from circuitkit.engine.dense import Activations
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.layout import Layout
from circuitkit.engine.weights import Attention, Weights


def final_stream(weights: Weights, batch: GatedBatch, nodes: int, gates: Tensor) -> Tensor:
    """[live row, d_model]: what the logits read. `gates` is [live row, source], and 0 outside `nodes`."""
    shape, live = weights.shape, slice(batch.layout.n_live)
    change = gates[:, INPUT, None] * batch.input_change  # how the stream differs from the replacement run's
    for number, (layer, base) in enumerate(zip(weights.layers, batch.base, strict=True)):
        heads, mlp, before = shape.heads(number), shape.mlp(number), change
        if nodes & set_of(heads):
            by_head = gates[:, heads.start : heads.stop].T[..., None]
            z = _z_change(layer.attention, base, batch.layout, before, by_head)
            change = change + ops.with_gain(layer.attention, ops.sum_heads(layer.attention, z))
        if shape.mlps and nodes >> mlp & 1:
            out = ops.run_mlp(layer.mlp, base.mlp_in[live] + (before if weights.parallel else change))
            change = change + gates[:, mlp, None] * (out - base.mlp_out[live])
    return batch.base[-1].out[live] + change


def _z_change(
    attention: Attention, base: Activations, layout: Layout, change: Tensor, gates: Tensor
) -> Tensor:
    """[head, live row, d_head]. `gates` is [head, live row, 1]."""
    live = slice(layout.n_live)
    qkv = ops.project_all(attention, base.attention_in[live] + change)
    qkv = torch.cat([qkv, base.qkv[:, layout.n_live :]], dim=1)
    entries = torch.arange(len(qkv), device=qkv.device).view(3, -1)
    z = ops.attend(attention, qkv, entries, layout.rows(EVERYWHERE), layout)
    if attention.post_norm:
        mixed = torch.lerp(base.raw_z[:, live], z, gates)
        z = z * ops.inverse_divisor(ops.sum_heads(attention, mixed), attention.post_norm)
    return gates * (z - base.z[:, live])
