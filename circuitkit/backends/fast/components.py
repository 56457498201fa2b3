"""Attention and MLPs as plain tensors, in one form for every family that the fast back end knows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.engine.components import Activations, Attention, DenseMlp, Reader
from circuitkit.engine.edits import Step
from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.matmuls import ACTIVATIONS, Linear, batched, linear
from circuitkit.engine.norms import Norm, inverse_divisor, normalize

MAX_SCORES = 1 << 22  # long prompts attend a few heads at a time


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [rotated width / 2]
    gain: float = 1.0

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles, half = positions[..., None] * self.frequencies, len(self.frequencies)
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


@dataclass(frozen=True)
class FastAttention(Attention):
    norm: Norm
    w_qkv: Tensor  # [head + 2 * kv_head, d_head, d_model]: queries, then keys, then values
    b_qkv: Tensor  # [head + 2 * kv_head, d_head]
    w_out: Tensor  # [head, d_head, d_model]
    b_out: Tensor | None  # [d_model]
    scale: float
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    window: int | None = None
    soft_cap: float | None = None
    post_norm: Norm | None = None
    wide_norms: tuple[Norm, ...] = ()  # RMSNorms across all heads' q, and across all their k

    def projection(self, kind: int, head: int) -> int:
        """Return where `w_qkv` holds a query head's q (0), k (1) or v (2)."""
        n_heads = len(self.w_out)
        n_kv = (len(self.w_qkv) - n_heads) // 2
        return head if kind == 0 else n_heads + (kind - 1) * n_kv + head // (n_heads // n_kv)

    def of_kind(self, kind: int) -> slice:
        """Return where `w_qkv` holds every q (0), k (1) or v (2)."""
        return slice(self.projection(kind, 0), self.projection(kind, len(self.w_out) - 1) + 1)

    def projections(self, head: int) -> list[Tensor]:
        return [self.w_qkv[self.projection(kind, head)] for kind in range(3)]

    def _project_shared(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to [projection, row, d_head], in the order of `w_qkv`."""
        flat = linear(normalize(stream, self.norm), Linear(self.w_qkv.flatten(0, 1)))
        qkv = flat.unflatten(1, (-1, self.d_head)) + self.b_qkv
        if self.wide_norms:
            q, k, v = (qkv[:, self.of_kind(kind)].flatten(1) for kind in range(3))
            qkv = torch.cat([*map(normalize, (q, k), self.wide_norms), v], dim=1).view_as(qkv)
        return qkv.transpose(0, 1)

    def project_all(self, stream: Tensor) -> Tensor:
        qkv, n_heads = self._project_shared(stream), self.n_heads
        shared = qkv[n_heads:]
        return torch.cat([qkv[:n_heads], shared.repeat_interleave(2 * n_heads // len(shared), dim=0)])

    def project_each(self, inputs: Tensor, readers: Sequence[Reader]) -> Tensor:
        matrices = [self.projection(part, head) for head, part in readers]
        which, normed = (
            indices(matrices, inputs.device),
            normalize(inputs.transpose(0, 1), self.norm).transpose(0, 1),
        )
        out = torch.baddbmm(
            self.b_qkv[which, None], normed, self.w_qkv.index_select(0, which).to(normed.dtype).mT
        )
        if not (self.wide_norms and readers):
            return out
        each = zip(normed, readers, matrices, strict=True)
        return out * torch.stack([self.wide_scales(x, [reader.part])[:, n] for x, reader, n in each])

    def input_gradients(self, stream: Tensor, gradients: Tensor, readers: Sequence[Reader]) -> Tensor:
        """A projection is linear, so nothing but the norm has to run forwards, and that only once."""
        if self.wide_norms:
            return super().input_gradients(stream, gradients, readers)
        which = indices([self.projection(part, head) for head, part in readers], stream.device)
        found = batched(gradients, self.w_qkv[which]).to(stream.dtype)
        with torch.enable_grad():
            normed = normalize(stream := stream.detach().requires_grad_(), self.norm)
        for one in found:
            one.copy_(torch.autograd.grad(normed, stream, one, retain_graph=True)[0])
        return found

    def wide_scales(self, x: Tensor, kinds: Sequence[int] = (0, 1)) -> Tensor:
        """Map [row, d_model] to [row, projection, d_head]: what the wide norms multiply the q and k of `x`
        by.
        """
        scales = x.new_ones(len(x), *self.b_qkv.shape)
        for kind, norm in ((kind, norm) for kind, norm in enumerate(self.wide_norms) if kind in kinds):
            whole = linear(x, Linear(self.w_qkv[self.of_kind(kind)].flatten(0, 1))).to(x.dtype)
            scale = inverse_divisor(whole, norm) * norm.weight
            scales[:, self.of_kind(kind)] = scale.unflatten(1, (-1, scales.shape[2]))
        return scales

    @property
    def remembered_floats(self) -> int:
        return (len(self.w_qkv) - self.n_heads) * self.d_head

    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        if step.layout.past is None:
            return super().z(stream, step, wired)
        qkv = self._project_shared(stream)
        q, k, v = (qkv[self.of_kind(kind)] for kind in range(3))
        return self._attend_with_past(q, k, v, step.rows, step.layout)

    def _attend_with_past(self, q: Tensor, k: Tensor, v: Tensor, rows: RowSet, layout: Layout) -> Tensor:
        """Each is [head, row, d_head]. Query heads that share a key and a value attend as one."""
        assert layout.past
        size = (2, len(k), len(layout.grid), layout.past.n_positions, self.d_head)
        keys, values = layout.past.state(lambda: k.new_zeros(size))
        at, owners = layout.position[layout.grid], torch.arange(len(layout.grid), device=k.device)[:, None]
        q, k = self._turned(q[:, rows.queries], k[:, layout.grid], rows.positions, at)
        keys[:, owners, at], values[:, owners, at] = k, v[:, layout.grid]
        group, seen = len(q) // len(k), slice(layout.n_positions)
        visible = self._visible(rows.positions, layout.n_positions).repeat(1, group, 1)
        together = q.unflatten(0, (-1, group)).transpose(1, 2).flatten(2, 3)  # [kv, example, query, d_head]
        z = self._attended(together, keys[:, :, seen], values[:, :, seen], visible)
        z = z.unflatten(2, (group, -1)).transpose(1, 2).flatten(0, 1)
        return z.flatten(1, 2).index_select(1, rows.pick)

    def _attended(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        if self.soft_cap is None:
            return functional.scaled_dot_product_attention(q, k, v, visible[None], scale=self.scale)
        return self._weights(q, k, visible) @ v

    def attend(self, qkv: Tensor, heads: Sequence[int], rows: RowSet, layout: Layout) -> Tensor:
        if layout.past:
            q, k, v = qkv.chunk(3)
            return self._attend_with_past(q, k, v, rows, layout)
        return self.attend_entries(qkv, torch.arange(len(qkv), device=qkv.device).view(3, -1), rows, layout)

    def attend_entries(self, table: Tensor, which: Tensor, rows: RowSet, layout: Layout) -> Tensor:
        """Attend, with each head's q, k and v taken from `table` [entry, row, d_head] by `which`."""
        size = rows.queries.numel() * layout.grid.shape[1]
        if size * which.shape[1] > MAX_SCORES > size and table.is_cpu:
            shares = which.split(MAX_SCORES // size, 1)
            return torch.cat([self.attend_entries(table, some, rows, layout) for some in shares])
        flat, starts = table.flatten(0, 1), which[..., None, None] * layout.n_rows
        q = functional.embedding(starts[0] + rows.queries, flat)  # [head, example, query, d_head]
        k, v = functional.embedding(starts[1:] + layout.grid, flat)  # [head, example, position, d_head]
        q, k, visible = self._positioned(q, k, rows.positions)
        return self._attended(q, k, v, visible).flatten(1, 2).index_select(1, rows.pick)

    def pattern(self, run: Activations, head: int, at: Tensor, layout: Layout) -> Tensor:
        q, k, _ = run.qkv.chunk(3)
        return self._weights(*self._positioned(q[head, layout.grid.gather(1, at)], k[head, layout.grid], at))

    def _positioned(self, q: Tensor, k: Tensor, at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q and k as they are multiplied, and which keys each query sees. `k` has every position."""
        n_positions = k.shape[-2]
        q, k = self._turned(q, k, at, torch.arange(n_positions, device=k.device))
        return q, k, self._visible(at, n_positions)

    def _turned(self, q: Tensor, k: Tensor, q_at: Tensor, k_at: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm and self.k_norm:
            q, k = normalize(q, self.q_norm), normalize(k, self.k_norm)
        return (self.rotary.rotate(q, q_at), self.rotary.rotate(k, k_at)) if self.rotary else (q, k)

    def _visible(self, at: Tensor, n_positions: int) -> Tensor:
        distance = at[..., None] - torch.arange(n_positions, device=at.device)
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)

    def _weights(self, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
        return soft_cap(q @ k.mT * self.scale, self.soft_cap).masked_fill(~visible, -torch.inf).softmax(-1)


@dataclass(frozen=True)
class FastMlp(DenseMlp):
    norm: Norm
    up: Linear
    down: Linear
    activation: str  # a key of ACTIVATIONS, or solu
    gate: Linear | None = None
    post_norm: Norm | None = None
    hidden_norm: Norm | None = None
    by_relevance: bool = False  # whether gradients follow the rules of relevance patching

    @property
    def computes_neurons_apart(self) -> bool:
        return self.activation != "solu" and not self.hidden_norm

    def matrices(self) -> list[Tensor]:
        return [layer.weight for layer in (self.up, self.down, self.gate) if layer]

    def neurons(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        if numbers is not None and not self.computes_neurons_apart:
            return self.neurons(stream)[:, numbers]
        if numbers is not None:
            return replace(
                self, up=_rows(self.up, numbers), gate=self.gate and _rows(self.gate, numbers)
            ).neurons(stream)
        x = normalize(stream, self.norm).to(self.up.weight.dtype)
        if self.activation == "solu" or self.by_relevance:  # which no matmul fuses
            hidden = linear(x, self.gate or self.up).to(stream.dtype)
            hidden = hidden * self._factor(hidden.detach() if self.by_relevance else hidden)
        else:
            hidden = linear(x, self.gate or self.up, self.activation)
        if self.gate:
            hidden = hidden * linear(x, self.up)
            hidden = (hidden + hidden.detach()) / 2 if self.by_relevance else hidden
        return normalize(hidden.to(stream.dtype), self.hidden_norm) if self.hidden_norm else hidden

    def _factor(self, x: Tensor) -> Tensor:
        """The activation is x times this."""
        if self.activation == "solu":
            return x.softmax(-1)
        return ACTIVATIONS[self.activation][0](x) / x.where(x != 0, 1)


def _rows(layer: Linear, numbers: Tensor) -> Linear:
    return Linear(layer.weight[numbers], None if layer.bias is None else layer.bias[numbers])


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap
