"""A layer's heads, computed by the model's own attention, linear attention or state-space module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.backends.general.blocks import Block
from circuitkit.backends.general.caching import Timeline
from circuitkit.backends.general.hooks import Change, given, hooked, one_token, widened
from circuitkit.backends.general.measuring import measured_norm, plain_linear_of, widths_of_linear
from circuitkit.backends.general.modules import bare
from circuitkit.circuits.shape import HEAD_PARTS, QUERY
from circuitkit.engine.components import Activations, Attention, Heads, Reader
from circuitkit.engine.edits import Step
from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.matmuls import batched


class BridgedHeads(Heads):
    """Heads that have one reader each. A head's z is what it would be if its whole layer read that input."""

    def __init__(self, block: Block, holds_divisors: bool) -> None:
        self._block, self._modules = block, block.modules
        after = self._modules.ln1_post
        self.post_norm = measured_norm(after, block.precision, holds_divisors) if after else None
        self.b_out = block.linear(self._modules.o).bias

    @property
    def n_heads(self) -> int:
        return self._block.shape.n_heads

    @property
    def d_head(self) -> int:
        return self._block.d_head

    @property
    def w_out(self) -> Tensor:  # type: ignore[override]
        return self._block.linear(self._modules.o).weight.T.unflatten(0, (self.n_heads, self.d_head))

    def _z_of(self, stream: Tensor, rows: RowSet, layout: Layout, changes: Sequence[Change] = ()) -> Tensor:
        """Map [row, d_model] to [head, selected, d_head]."""
        timeline = layout.past and Timeline.of(self._block.stack, layout)
        call, padded = timeline.call(self._block.number) if timeline else None, timeline or layout
        grid = self._block.on_prompts(stream[padded.grid], self._modules.o.hook_in, changes, call)
        return self.by_head(padded.of_grid(grid.reshape(*layout.grid.shape, -1), rows))

    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        return self._z_of(
            step.on_every_row(stream, lambda others: others.attention_in), step.rows, step.layout
        )

    def z_of_readers(
        self, inputs: Tensor, read: RowSet, readers: Sequence[Reader], heads: Sequence[int], step: Step
    ) -> Tensor:
        assert step.others
        stream = step.others.attention_in
        own = {
            reader.head: stream.index_copy(0, read.numbers, x)
            for reader, x in zip(readers, inputs, strict=True)
        }
        return torch.stack(
            [self._z_of(own.get(head, stream), step.rows, step.layout)[head] for head in heads]
        )

    def after_readers(self, run: Activations) -> Tensor:
        return run.raw_z

    def reader_gradients(self, run: Activations, gradient: Tensor, layout: Layout) -> Tensor:
        with torch.enable_grad():
            stream = run.attention_in.detach().requires_grad_()
            each = zip(self._z_of(stream, layout.all_rows(), layout), gradient, strict=True)
            found = [torch.autograd.grad(z, stream, at_z, retain_graph=True)[0] for z, at_z in each]
        return torch.stack(found)[:, : layout.n_live]

    def pattern(self, run: Activations, head: int, at: Tensor, layout: Layout) -> Tensor | None:
        """An attention module returns its weights after its output."""
        result = self._block.on_prompts(run.attention_in[layout.grid], self._modules.mixer)
        weights, length = result[1] if isinstance(result, tuple) else None, layout.grid.shape[1]
        if not isinstance(weights, Tensor) or weights.shape[-2:] != (length, length):
            return None
        own = weights.reshape(len(layout.grid), self.n_heads, length, length)[:, head]
        return own.gather(1, at[..., None].expand(-1, -1, length))

    def projections(self, head: int) -> list[Tensor]:
        return []


class _Projection(NamedTuple):
    """A module that computes some of the heads' q, k or v."""

    module: Any
    norm: Any  # one across all heads belongs here, since it reads what the other heads read
    columns: Tensor  # [head, width]: each head's, in the module's output

    @property
    def end(self) -> Any:
        return (self.norm or self.module).hook_out


class BridgedAttention(BridgedHeads, Attention):
    """A gate on a head's z reads what its query reads, and so counts as part of its q."""

    def __init__(self, block: Block, holds_divisors: bool) -> None:
        super().__init__(block, holds_divisors)
        own, device = self._modules, block.precision.like.device
        modules = [own.q, own.k, own.v] if own.q else [own.qkv] * len(HEAD_PARTS)
        columns = block.stack.modules.fused_columns
        if own.q:
            columns = [torch.arange(widths_of_linear(module)[1]) for module in modules]
        n_kv = len(columns[-1]) // self.d_head
        self._group = self.n_heads // n_kv  # query heads that share a key and a value
        self._parts = []
        for part, module, norm in zip(HEAD_PARTS, modules, (own.q_norm, own.k_norm, None), strict=True):
            by_head = columns[part].view(self.n_heads if part == QUERY else n_kv, -1).to(device)
            weight = norm and getattr(bare(norm), "weight", None)
            is_wide = own.q and weight is not None and weight.shape == (by_head.numel(),) != (self.d_head,)
            by_head = by_head.repeat_interleave(self.n_heads // len(by_head), dim=0)
            self._parts.append([_Projection(module, norm if is_wide else None, by_head)])
        if own.head_gate:
            of_gate = torch.arange(widths_of_linear(own.head_gate)[1], device=device).view(self.n_heads, -1)
            self._parts[QUERY].append(_Projection(own.head_gate, None, of_gate))
        self._width = max(sum(x.columns.shape[1] for x in projections) for projections in self._parts)

    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        return Attention.z(self, stream, step) if wired else BridgedHeads.z(self, stream, step)

    @property
    def remembered_floats(self) -> int:
        return super().remembered_floats // self._group

    z_of_readers = Attention.z_of_readers
    after_readers = Attention.after_readers
    reader_gradients = Attention.reader_gradients

    def projections(self, head: int) -> list[Tensor]:
        return [self._block.linear(x.module).weight[x.columns[head]] for some in self._parts for x in some]

    def _normed(self, stream: Tensor) -> Tensor:
        """Return [..., row, d_model]: what its projections are given."""
        self._block.fetch()
        stream, norm = self._block.scaled(stream), self._modules.ln1
        with hooked([], self._block.precision.is_half):
            return norm(stream.reshape(1, -1, stream.shape[-1])).view(stream.shape) if norm else stream

    def _whole(self, projection: _Projection, normed: Tensor) -> Tensor:
        """Map [n, row, d_model] to [n, row, column]."""
        with hooked([], self._block.precision.is_half):
            out = projection.module(normed)
            return projection.norm(out) if projection.norm else out

    def _padded(self, pieces: list[Tensor]) -> Tensor:
        joined = torch.cat(pieces, dim=-1)
        return functional.pad(joined, (0, self._width - joined.shape[-1]))

    def project_all(self, stream: Tensor) -> Tensor:
        normed = self._normed(stream[None])
        distinct = {x.module: x for projections in self._parts for x in projections}
        wholes = {module: self._whole(x, normed)[0] for module, x in distinct.items()}
        parts = [self._padded([wholes[x.module][:, x.columns] for x in some]) for some in self._parts]
        return torch.cat(parts, dim=1).transpose(0, 1)

    def project_each(self, inputs: Tensor, readers: Sequence[Reader]) -> Tensor:
        out, device = inputs.new_zeros(*inputs.shape[:2], self._width), inputs.device
        for part in {reader.part for reader in readers}:
            some = [number for number, reader in enumerate(readers) if reader.part == part]
            heads, at = indices([readers[n].head for n in some], device), indices(some, device)
            normed = self._normed(inputs[at])
            pieces = [self._of_heads(projection, normed, heads) for projection in self._parts[part]]
            out = out.index_copy(0, at, self._padded(pieces))
        return out

    def _of_heads(self, projection: _Projection, normed: Tensor, heads: Tensor) -> Tensor:
        """Map [head, row, d_model] to [head, row, width]. A head needs only its rows of a plain matrix."""
        columns, plain = projection.columns[heads], plain_linear_of(projection.module)
        if projection.norm or not plain:
            return self._whole(projection, normed).gather(2, columns[:, None].expand(-1, normed.shape[1], -1))
        out = batched(normed, widened(plain.weight[columns]).mT)
        return out if plain.bias is None else out + plain.bias[columns][:, None]

    def attend(self, qkv: Tensor, heads: Sequence[int], rows: RowSet, layout: Layout) -> Tensor:
        """Heads that share a key and a value in the model have their own here, so they take turns."""
        z = qkv.new_zeros(len(heads), len(rows), self.d_head)
        unread = torch.zeros_like(self._block.precision.like).expand(layout.n_rows, -1)
        for turn in {head % self._group for head in heads}:
            some = [number for number, head in enumerate(heads) if head % self._group == turn]
            own, at = indices([heads[number] for number in some], qkv.device), indices(some, qkv.device)
            changes = self._handing_over(qkv.unflatten(0, (len(HEAD_PARTS), -1))[:, at], own, layout)
            z = z.index_copy(0, at, self._z_of(unread, rows, layout, changes)[own])
        return z

    def _handing_over(self, qkv: Tensor, heads: Tensor, layout: Layout) -> list[Change]:
        """Make the projections give these heads' q, k and v [3, head, row, width], and zeros for the rest."""
        outputs: dict[Any, Tensor] = {}
        for values, projections in zip(qkv, self._parts, strict=True):
            start = 0
            for projection in projections:
                end, stop = projection.end, start + projection.columns.shape[1]
                if end not in outputs:
                    outputs[end] = qkv.new_zeros(layout.n_rows, widths_of_linear(projection.module)[1])
                own = values[..., start:stop].transpose(0, 1).flatten(1)
                outputs[end], start = (
                    outputs[end].index_copy(1, projection.columns[heads].flatten(), own),
                    stop,
                )
        grid = Timeline.of(self._block.stack, layout).grid if layout.past else layout.grid
        spared = {projection.module.hook_in for projections in self._parts for projection in projections}
        return [
            *((x, one_token) for x in spared),
            *((x, given(out[grid])) for x, out in outputs.items()),
        ]


class NoHeads(BridgedHeads):
    """It stands for the heads of a layer that has none, and writes nothing."""

    def __init__(self, block: Block) -> None:
        self._block, self.post_norm, self.b_out = block, None, None

    @property
    def w_out(self) -> Tensor:  # type: ignore[override]
        return self._block.precision.like.expand(0, self.d_head, -1)

    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        return stream[None, :, : self.d_head][:0]

    def sum_heads(self, z: Tensor) -> Tensor:
        return z.new_zeros(z.shape[1], len(self._block.precision.like))


def heads_of(block: Block, holds_divisors: bool) -> BridgedHeads:
    if not block.shape.n_heads:
        return NoHeads(block)
    return (BridgedAttention if block.shape.has_qkv else BridgedHeads)(block, holds_divisors)
