"""The dense pass: the whole model, layer by layer. It serves baselines, means, replacements and gradients."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.engine import ops
from circuitkit.engine.layout import Layout
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


@dataclass(frozen=True)
class Activations:
    """One layer's activations."""

    attention_in: Tensor  # [row, d_model]
    qkv: Tensor  # [3 * head, row, d_head]
    raw_z: Tensor  # [head, row, d_head]
    z: Tensor  # raw_z over the divisor of a norm after attention: a head's output is linear in this
    mlp_in: Tensor  # [row, d_model]
    mlp_out: Tensor  # [row, d_model]
    out: Tensor  # [row, d_model]: the stream after the layer

    def at(self, rows: Tensor) -> "Activations":
        raw_z = self.raw_z[:, rows]
        z = raw_z if self.z is self.raw_z else self.z[:, rows]
        return Activations(
            self.attention_in[rows],
            self.qkv[:, rows],
            raw_z,
            z,
            self.mlp_in[rows],
            self.mlp_out[rows],
            self.out[rows],
        )


class Outputs(NamedTuple):
    """What a layer's heads and MLP write, in the terms of `Activations`."""

    raw_z: Tensor
    z: Tensor
    mlp_out: Tensor


class Hooks:
    """Where a caller can see or change a pass, in their order in a layer. These change nothing."""

    def replacement(self, layer: int) -> Outputs | None:
        """What the layer is to write, in place of computing its own outputs."""
        return None

    def on_the_way(self, middle: Tensor, mlp_raw: Tensor) -> None:
        """What `Activations` lacks: the stream after attention, and the MLP's output before any norm."""


def forward(
    weights: Weights, embedded: Tensor, layout: Layout, hooks: Hooks | None = None
) -> Iterator[Activations]:
    """Each layer is computed when it is asked for, and autograd can follow it."""
    hooks, rows = hooks or Hooks(), layout.all_rows()
    entries = torch.arange(3 * weights.shape.n_heads, device=weights.device).view(3, -1)
    stream = ops.with_positions(weights, embedded, layout)
    for number, layer in enumerate(weights.layers):
        attention, given = layer.attention, hooks.replacement(number)
        qkv = ops.project_all(attention, stream)
        if given:
            raw_z, z = given.raw_z, given.z
            heads_out = ops.sum_heads(attention, z)
        else:
            z = raw_z = ops.attend(attention, qkv, entries, rows, layout)
            heads_out = ops.sum_heads(attention, raw_z)
            if attention.post_norm:
                scale = ops.inverse_divisor(heads_out, attention.post_norm)
                z, heads_out = raw_z * scale, heads_out * scale
        middle = ops.add_attention(attention, stream, heads_out)
        # An alias, so that it has a gradient of its own.
        mlp_in = (stream if weights.parallel else middle)[:]
        if given:
            mlp_out = given.mlp_out
        else:
            hooks.on_the_way(middle, mlp_raw := ops.raw_mlp(layer.mlp, mlp_in))
            mlp_out = ops.after_mlp(layer.mlp, mlp_raw)
        activations = Activations(stream, qkv, raw_z, z, mlp_in, mlp_out, middle + mlp_out)
        yield activations
        stream = activations.out


def final_stream(weights: Weights, layout: Layout) -> Tensor:
    """[row, d_model]: what the logits read on the clean prompts."""
    return deque(forward(weights, ops.embed(weights, layout.clean), layout), maxlen=1)[0].out


def last_stream(weights: Weights, prompts: Sequence[tuple[int, ...]]) -> Tensor:
    """[prompt, d_model]: what the logits read at each prompt's last token."""
    layout = Layout([Example(prompt, prompt) for prompt in prompts], weights.device)
    return final_stream(weights, layout)[layout.last]
