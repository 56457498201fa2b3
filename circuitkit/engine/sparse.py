"""Running compiled circuits on one batch of examples."""

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.circuits.positions import Where
from circuitkit.engine import ops
from circuitkit.engine.dense import Activations
from circuitkit.engine.layout import Layout
from circuitkit.engine.program import INPUT_SLOT, STREAM_SLOT, AttentionStep, MlpStep, Program, Sums, Write
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.trace import Shared, Trace
from circuitkit.engine.weights import Weights


class Batch:
    """The replacements for some examples, and the buffers that circuits reuse on them.

    A `lean` batch holds one layer's replacement at a time, and so computes them again for each circuit.
    """

    def __init__(
        self, weights: Weights, layout: Layout, replacer: Replacer, n_slots: int, lean: bool = False
    ) -> None:
        self.weights, self.layout = weights, layout
        replaced = replacer.run(weights, layout)
        self._again = partial(replacer.run, weights, layout) if lean else None
        self.replaced = {} if lean else dict(enumerate(replaced.layers))
        self.pool = replaced.embedded.new_empty(n_slots, layout.n_live, weights.d_model)
        self.pool[INPUT_SLOT] = (ops.embed(weights, layout.clean) - replaced.embedded)[: layout.n_live]
        self.shared = Shared()

    def run(self, program: Program) -> Tensor:
        """[circuit, row, d_model]: the stream that the logits read, right where it was asked for."""
        if (more := program.n_slots - len(self.pool)) > 0:
            self.pool = torch.cat([self.pool, self.pool.new_empty(more, *self.pool.shape[1:])])
        coming = enumerate(self._again().layers if self._again else ())
        for step in program.steps:
            self._reach(step.layer, coming)
            if isinstance(step, MlpStep):
                self._mlp(step, program.trace)
            else:
                self._attention(step, program.trace)
        for key in program.trace.release:
            del self.shared.outputs[key]
        self._reach(last := len(self.weights.layers) - 1, coming)
        before = self.replaced[last].out
        if self._again:
            self.replaced.clear()
        streams = before.repeat(len(program.output.starts), 1, 1)
        streams[:, self.layout.rows(program.output.where).at] = self._add_up(
            program.output, before
        ).transpose(0, 1)
        return streams

    def _reach(self, layer: int, coming: Iterator[tuple[int, Activations]]) -> None:
        while layer not in self.replaced:
            self.replaced = dict([next(coming)])

    def _add_up(self, sums: Sums, stream: Tensor) -> Tensor:
        """[selected, sum, d_model]. Going row by row keeps each row's slots in the processor's cache."""
        rows = self.layout.rows(sums.where)
        if not len(rows):
            return stream.new_empty(0, len(sums.starts), stream.shape[1])
        self.pool[STREAM_SLOT, rows.at] = stream[rows.at]
        terms = rows.numbers[:, None] + sums.slots * self.layout.n_live
        starts = torch.arange(0, terms.numel(), len(sums.slots), device=terms.device)[:, None] + sums.starts
        total = functional.embedding_bag(
            terms.flatten(), self.pool.flatten(0, 1), starts.flatten(), mode="sum"
        )
        return total.unflatten(0, starts.shape)

    def _mlp(self, step: MlpStep, trace: Trace) -> None:
        replaced, changes = self.replaced[step.layer], {}
        for nodes, sums in step.computed:
            streams = self._add_up(sums, replaced.mlp_in)
            out = ops.run_mlp(self.weights.layers[step.layer].mlp, streams.flatten(0, 1)).view_as(streams)
            out -= replaced.mlp_out[self.layout.rows(sums.where).at][:, None]
            for node, change in zip(nodes, out.unbind(1), strict=True):
                changes[node] = change
                if trace.save >> node & 1:
                    self.shared.outputs[trace.keys[node]] = change.contiguous()
        for node, slot in step.slots.items():
            if trace.placed >> node & 1:
                self.pool[slot].zero_()
            change = changes[node] if node in changes else self.shared.outputs[trace.keys[node]]
            self.pool[slot, self.layout.rows(trace.where[node]).at] = change

    def _attention(self, step: AttentionStep, trace: Trace) -> None:
        attention, z = self.weights.layers[step.layer].attention, {}  # each z is [selected, d_head]
        qkv = self._project(step)
        for heads in step.attends:
            computed = ops.attend(attention, qkv, heads.index, self.layout.rows(heads.where), self.layout)
            for node, value in zip(heads.nodes, computed, strict=True):
                z[node] = value
                if trace.save >> node & 1:
                    self.shared.outputs[trace.keys[node]] = value.clone()
        z |= {node: self.shared.outputs[trace.keys[node]] for node in step.loads}
        scale = self._post_norm_scale(step, z)
        for write in step.writes:
            self._write(write, step.layer, torch.stack([z[node] for node in write.heads.nodes]), scale)

    def _project(self, step: AttentionStep) -> Tensor:
        """[projection, row, d_head]: the q, k and v that the layer's computed heads use."""
        attention, replaced = self.weights.layers[step.layer].attention, self.replaced[step.layer]
        qkv = replaced.qkv.index_select(0, step.table)
        for sums, projections in step.reads:
            rows = self.layout.rows(sums.where)
            normed = ops.normalize(self._add_up(sums, replaced.attention_in), attention.norm)
            inputs = normed.transpose(0, 1)  # [sum, selected, d_model]
            for projection in projections:
                which = projection.weights
                matrices = attention.w_qkv.index_select(0, which.flatten()).view(
                    len(which), -1, inputs.shape[2]
                )
                out = ops.batched(inputs[projection.sums], matrices.mT).unflatten(2, (which.shape[1], -1))
                out = out.transpose(1, 2) + attention.b_qkv[which][:, :, None]
                if attention.wide_norms:  # each sum's own divisor, over all heads, as if all read that sum
                    for part, x, wanted in zip(out, inputs[projection.sums], which, strict=True):
                        part *= ops.wide_scales(attention, x)[:, wanted].transpose(0, 1)
                qkv[projection.target, rows.at] = out.flatten(0, 1)
        return qkv

    def _post_norm_scale(self, step: AttentionStep, z: dict[int, Tensor]) -> Tensor | None:
        """[row, 1]: one over the norm's divisor, taken over live heads and the others' replacements."""
        attention = self.weights.layers[step.layer].attention
        if attention.post_norm is None:
            return None
        mixed = self.replaced[step.layer].raw_z.clone(memory_format=torch.contiguous_format)
        for heads in step.neighbours:
            numbers = self.layout.rows(heads.where).numbers
            mixed[heads.index[:, None], numbers] = torch.stack([z[node] for node in heads.nodes])
        at = self.layout.rows(reduce(Where.covering, (heads.where for heads in step.neighbours))).at
        scale = mixed.new_empty(self.layout.n_rows, 1)
        scale[at] = ops.inverse_rms(ops.sum_heads(attention, mixed[:, at]), attention.post_norm.eps)
        return scale

    def _write(self, write: Write, layer: int, z: Tensor, scale: Tensor | None) -> None:
        attention, index = self.weights.layers[layer].attention, write.heads.index
        rows, slots = self.layout.rows(write.heads.where), self.pool[write.slots]
        if scale is not None:
            z *= scale[rows.at]
        z -= self.replaced[layer].z[:, rows.at].index_select(0, index)
        change = z.unflatten(0, (len(slots), -1)).transpose(1, 2).flatten(2)
        matrices = attention.w_out.index_select(0, index).view(len(slots), -1, slots.shape[2])
        if write.placed:
            slots.zero_()
        if isinstance(rows.at, slice) and scale is None:
            ops.batched(change, matrices, out=slots)
        else:
            slots[:, rows.at] = ops.with_gain(attention, ops.batched(change, matrices).to(slots.dtype))
