"""The sparse pass: running a program on one batch of examples, as differences from a base run.

The base is the replacement run or, for trials, a parent circuit's.
"""

from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.backends.fast.components import FastAttention
from circuitkit.backends.fast.program import (
    AttentionStep,
    Heads,
    MlpStep,
    Program,
    Projection,
    Sums,
    SumStep,
    Write,
)
from circuitkit.backends.fast.slots import INPUT_SLOT, STREAM_SLOT
from circuitkit.backends.fast.trace import SharedOutputs, Trace
from circuitkit.circuits.positions import Where
from circuitkit.engine.components import Activations
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.matmuls import batched
from circuitkit.engine.norms import normalize
from circuitkit.engine.replacement import Replacer

if TYPE_CHECKING:
    from circuitkit.backends.fast.weights import Weights


class Base(Protocol):
    """A run's activations by layer, which are asked for in order."""

    def __getitem__(self, layer: int, /) -> Activations: ...


class Observer(Protocol):
    """It is shown what a program of one copy computes."""

    def heads(self, layer: int, heads: Heads, rows: RowSet, qkv: Tensor, z: Tensor) -> None:
        """`qkv` is [3, head, row, d_head], and `z` [head, selected, d_head]."""

    def mlp(self, layer: int, rows: RowSet, out: Tensor) -> None:
        """`out` is [selected, d_model]."""


class LayerAtATime:
    """A base that holds only the layer that was last asked for."""

    def __init__(self, layers: Iterator[Activations]) -> None:
        self._coming, self._held = enumerate(layers), dict[int, Activations]()

    def __getitem__(self, layer: int) -> Activations:
        while layer not in self._held:
            self._held = dict([next(self._coming)])
        return self._held[layer]


class Batch:
    """The replacement run for some examples, and the pool that programs reuse on them.

    A `lean` batch does not hold that run, and so computes it again for each program.
    """

    def __init__(
        self, weights: "Weights", layout: Layout, replacer: Replacer, n_slots: int, lean: bool = False
    ) -> None:
        self.weights, self.layout, self.replacer = weights, layout, replacer
        replacement = replacer.run(weights, layout)
        self.replaced = [] if lean else list(replacement.layers)
        # [slot, live row, d_model]
        self.pool = replacement.embedded.new_empty(n_slots, layout.n_live, weights.d_model)
        self.pool[INPUT_SLOT] = (weights.embed(layout.clean) - replacement.embedded)[: layout.n_live]
        self.shared = SharedOutputs()

    def replacement_run(self) -> Base:
        return self.replaced or LayerAtATime(self.replacer.run(self.weights, self.layout).layers)

    def last_streams(self, program: Program, base: Base | None = None) -> Tensor:
        """Return [circuit, example, d_model]: what the logits read at each last token."""
        streams = self.run(program, base or self.replacement_run())
        return streams[self.layout.last_among_ends].transpose(0, 1)

    def run(self, program: Program, base: Base, observer: Observer | None = None) -> Tensor:
        """Return [selected, circuit, d_model]: what the logits read, in the rows that the program asks
        for.
        """
        if program.n_slots > len(self.pool):
            more = self.pool.new_empty(program.n_slots - len(self.pool), *self.pool.shape[1:])
            self.pool = torch.cat([self.pool, more])
        for step in program.steps:
            if isinstance(step, SumStep):
                self.pool[step.slot] = self._add_up(step.sums)[:, 0]
            elif isinstance(step, MlpStep):
                self._mlp(step, program.trace, base[step.layer], observer)
            else:
                self._attention(step, program.trace, base[step.layer], observer)
        for key in program.trace.release:
            del self.shared.outputs[key]
        return self._inputs(program.output, base[len(self.weights.layers) - 1].out)

    def _inputs(self, sums: Sums, stream: Tensor) -> Tensor:
        """Return [selected, sum * copy, d_model], for readers that start from this stream."""
        rows = self.layout.rows(sums.where)
        self.pool[STREAM_SLOT, rows.at] = stream[rows.at]
        return self._add_up(sums)

    def _add_up(self, sums: Sums) -> Tensor:
        """Going row by row keeps each row's slots in the processor's cache."""
        rows = self.layout.rows(sums.where)
        if not len(rows):
            return self.pool.new_empty(0, len(sums.starts), self.weights.d_model)
        terms = rows.numbers[:, None] + sums.slots * self.layout.n_live
        starts = torch.arange(0, terms.numel(), len(sums.slots), device=terms.device)[:, None] + sums.starts
        total = functional.embedding_bag(
            terms.flatten(),
            self.pool.flatten(0, 1),
            starts.flatten(),
            mode="sum",
            per_sample_weights=None if sums.signs is None else sums.signs.repeat(len(rows)),
        )
        return total.unflatten(0, starts.shape)

    def _mlp(self, step: MlpStep, trace: Trace, base: Activations, observer: Observer | None) -> None:
        changes: dict[int, Tensor] = {}  # each is [copy, selected, d_model]
        for mlps in step.computed:
            rows, streams = self.layout.rows(mlps.inputs.where), self._inputs(mlps.inputs, base.mlp_in)
            out = self.weights.layers[step.layer].mlp.output(streams.flatten(0, 1)).view_as(streams)
            if observer:
                observer.mlp(step.layer, rows, out[:, 0])
            out -= base.mlp_out[rows.at][:, None]
            changes.update(zip(mlps.nodes, out.transpose(0, 1).split(trace.n_copies), strict=True))
        self._save(changes, trace)
        for node, slots in step.slots.items():
            if trace.placed >> node & 1:
                self.pool[slots].zero_()
            change = changes[node] if node in changes else self.shared.outputs[trace.keys[node]]
            self.pool[slots, self.layout.rows(trace.where[node]).at] = change

    def _save(self, outputs: dict[int, Tensor], trace: Trace) -> None:
        for node, output in outputs.items():
            if trace.save >> node & 1:
                self.shared.outputs[trace.keys[node]] = output.clone(memory_format=torch.contiguous_format)

    def _attention(
        self, step: AttentionStep, trace: Trace, base: Activations, observer: Observer | None
    ) -> None:
        attention = self.weights.layers[step.layer].attention
        table = self._table(step, attention, base, trace.n_copies)
        raw_z: dict[int, Tensor] = {}  # each is [copy, selected, d_head]
        for attend in step.attends:
            rows = self.layout.rows(attend.heads.where)
            computed = attention.attend_entries(table, attend.entries, rows, self.layout)
            raw_z.update(zip(attend.heads.nodes, computed.split(trace.n_copies), strict=True))
        self._save(raw_z, trace)
        raw_z.update({node: self.shared.outputs[trace.keys[node]] for node in step.loads})
        scale = self._post_norm_scale(step, attention, base, raw_z, trace.n_copies)

        def z_of(heads: Heads) -> Tensor:
            """Return [head, copy, selected, d_head]."""
            z = torch.stack([raw_z[node] for node in heads.nodes])
            return z if scale is None else z.mul_(scale[:, self.layout.rows(heads.where).at])

        if observer:
            for attend in step.attends:
                rows = self.layout.rows(attend.heads.where)
                observer.heads(
                    step.layer, attend.heads, rows, table[attend.entries], z_of(attend.heads)[:, 0]
                )
        for write in step.writes:
            self._write(write, attention, base, z_of(write.heads))

    def _table(
        self, step: AttentionStep, attention: FastAttention, base: Activations, n_copies: int
    ) -> Tensor:
        """Return [entry * copy, row, d_head]: the q, k and v that the layer's computed heads use."""
        table = base.qkv.index_select(0, step.table)
        by_entry = table.unflatten(0, (len(table) // n_copies, n_copies))
        for read in step.reads:
            rows = self.layout.rows(read.sums.where)
            normed = normalize(self._inputs(read.sums, base.attention_in), attention.norm)
            inputs = normed.transpose(0, 1).unflatten(0, (-1, n_copies))  # [sum, copy, selected, d_model]
            for projection in read.projections:
                out = _project(attention, projection, inputs[projection.sums].flatten(1, 2))
                by_entry[projection.entries, :, rows.at] = out.unflatten(1, (n_copies, len(rows)))
        return table

    def _post_norm_scale(
        self,
        step: AttentionStep,
        attention: FastAttention,
        base: Activations,
        raw_z: dict[int, Tensor],
        n_copies: int,
    ) -> Tensor | None:
        """Return [copy, row, 1]: one over the norm's divisor, taken over kept heads and the others'
        replacements.
        """
        if attention.post_norm is None:
            return None
        mixed = base.raw_z[:, :, None].repeat(1, 1, n_copies, 1)  # [head, row, copy, d_head]
        for normed in step.normed:
            heads = normed.heads
            places = heads.numbers[:, None], self.layout.rows(heads.where).numbers
            live = torch.stack([raw_z[node] for node in heads.nodes]).transpose(1, 2)
            mixed[places] = live.where(normed.kept[:, None, :, None] > 0, mixed[places])
        rows = self.layout.rows(reduce(Where.covering, (normed.heads.where for normed in step.normed)))
        scale = mixed.new_empty(self.layout.n_rows, n_copies, 1)
        scale[rows.at] = attention.inverse_divisor(mixed[:, rows.at].flatten(1, 2)).view(
            len(rows), n_copies, 1
        )
        return scale.transpose(0, 1)

    def _write(self, write: Write, attention: FastAttention, base: Activations, z: Tensor) -> None:
        """`z` is [head, copy, selected, d_head], and is used up."""
        rows, slots = self.layout.rows(write.heads.where), self.pool[write.slots]
        n_bundles, d_model = len(slots) // z.shape[1], self.weights.d_model
        z -= base.z[:, rows.at].index_select(0, write.heads.numbers)[:, None]
        # [bundle, copy * selected, head * d_head], so that one matmul also adds up a bundle's heads
        change = z.flatten(1, 2).unflatten(0, (n_bundles, -1)).transpose(1, 2).flatten(2)
        matrices = attention.w_out.index_select(0, write.heads.numbers).view(n_bundles, -1, d_model)
        if write.placed:
            slots.zero_()
        if isinstance(rows.at, slice) and attention.post_norm is None:
            batched(change, matrices, out=slots.view(n_bundles, -1, d_model))
        else:
            out = attention.with_gain(batched(change, matrices).to(slots.dtype))
            slots[:, rows.at] = out.reshape(len(slots), len(rows), d_model)


def _project(attention: FastAttention, projection: Projection, inputs: Tensor) -> Tensor:
    """Map [sum, row, d_model] to [sum * width, row, d_head]."""
    which = projection.matrices
    matrices = attention.w_qkv if projection.is_whole else attention.w_qkv.index_select(0, which.flatten())
    out = batched(inputs, matrices.reshape(len(which), -1, inputs.shape[2]).mT)
    out = out.unflatten(2, (which.shape[1], -1)).transpose(1, 2) + attention.b_qkv[which][:, :, None]
    if attention.wide_norms:  # each sum's own divisor, over all heads, as if all read that sum
        for part, stream, own in zip(out, inputs, which, strict=True):
            part *= attention.wide_scales(stream)[:, own].transpose(0, 1)
    return out.flatten(0, 1)
