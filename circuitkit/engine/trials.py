"""Trials: circuits that each lack a little of one parent, run as differences from the parent's run.

A trial recomputes only the readers that its cut reaches, and several trials go through each matmul together.
The parent itself runs the same way, as one trial that differs from the replacement run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import END, EVERYWHERE, Where
from circuitkit.circuits.shape import members
from circuitkit.engine import ops
from circuitkit.engine.batches import layer_floats, max_tokens
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.program import grouped
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.trace import positions, stages
from circuitkit.engine.weights import Linear, Weights

KEPT_SUMS, LONG_SUM = 32, 8  # a parent keeps its longest sums, for trials to start from
MAX_TRIALS, SLOTS_A_TRIAL = 64, 24
Masks = tuple[int, ...]  # a reader's sources in each trial
Terms = list[tuple[int, int]]  # slots, and their signs


@dataclass
class Cuts:
    """What some trials change."""

    nodes: list[int]  # the kept nodes of each
    readers: dict[int, Masks]  # those whose input differs from the parent's in any
    moved: int  # the nodes whose output does
    slots: dict[int, int] = field(default_factory=dict)  # a set of moved nodes -> its first trial's slot

    def __len__(self) -> int:
        return len(self.nodes)


def footprint(weights: Weights, circuit: Circuit) -> int:
    """The floats that a `Parent` holds for each row."""
    vectors = 2 * (circuit.n_nodes + 1) + KEPT_SUMS + 1
    return vectors * weights.d_model + 5 * len(weights.layers) * layer_floats(weights) // 3


class Parent:
    """A circuit's run on one batch of examples. It holds circuits of up to `n_nodes` nodes.

    Its pool has a slot for the stream, one for each source's output minus its replacement, the kept sums of
    those, and then room for what trials move.
    """

    def __init__(self, weights: Weights, layout: Layout, replacer: Replacer, n_nodes: int) -> None:
        self.weights, self.layout, self.shape = weights, layout, weights.shape
        self.width = max(1, min(MAX_TRIALS, max_tokens(weights) // layout.n_live))  # trials at a time
        self.circuit: Circuit | None = None
        replaced = replacer.run(weights, layout)
        self.replaced = list(replaced.layers)
        self.free = 2 + n_nodes + KEPT_SUMS
        room = max(n_nodes, SLOTS_A_TRIAL * self.width)
        self.pool = replaced.embedded.new_empty(self.free + room, layout.n_live, weights.d_model)
        self.pool[1] = (ops.embed(weights, layout.clean) - replaced.embedded)[: layout.n_live]

    def _settle(self, circuit: Circuit) -> None:
        if circuit.places:
            raise ValueError("A parent is kept at all positions.")
        self.circuit, self.nodes, self.inputs = None, circuit.nodes, circuit.inputs()
        self.where, self.stages = positions(circuit, END, self.weights.coupled), stages(circuit)
        self.slots = {node: 1 + number for number, node in enumerate(members(circuit.nodes | 1))}
        longest = sorted(set(self.inputs.values()), key=lambda mask: (mask.bit_count(), mask))[-KEPT_SUMS:]
        self.to_keep, self.sums = {mask for mask in longest if mask.bit_count() >= LONG_SUM}, dict[int, int]()
        self.terms, self.layers, self.settling = cache(self._terms), list(self.replaced), True
        everything: dict[int, Masks] = {reader: (mask,) for reader, mask in self.inputs.items() if mask}
        self._run(Cuts([circuit.nodes], everything, circuit.nodes))
        self.circuit, self.settling = circuit, False

    def trials(self, parent: Circuit, circuits: Sequence[Circuit]) -> Iterator[Tensor]:
        """[trial, example, d_model] for some at a time. Each circuit is a part of the parent."""
        if parent is not self.circuit:
            self._settle(parent)
        done, width = 0, self.width
        while some := circuits[done : done + width]:
            cuts = self._cuts(some)
            if self._allocate(cuts) > len(self.pool):
                width = len(some) // 2
                continue
            yield self._run(cuts)
            done, width = done + len(some), min(self.width, width + 1)

    def _cuts(self, circuits: Sequence[Circuit]) -> Cuts:
        cut: dict[int, dict[int, int]] = {}
        lost = 0
        for trial, circuit in enumerate(circuits):
            if circuit.places or circuit.nodes & ~self.nodes:
                raise ValueError("A trial has some of its parent's nodes, at all positions.")
            lost |= self.nodes & ~circuit.nodes
            for reader, mask in circuit.inputs().items():
                if mask != self.inputs[reader]:
                    if mask & ~self.inputs[reader]:
                        raise ValueError("A trial has an edge that its parent lacks.")
                    cut.setdefault(reader, {})[trial] = mask
        cuts = Cuts([circuit.nodes for circuit in circuits], {}, 0)
        for stage in [*self.stages, [self.shape.logits]]:
            moved, whole = 0, sum(1 << node for node in stage)
            for reader in (reader for node in stage for reader in self.shape.readers(node)):
                if (usual := self.inputs[reader]) & cuts.moved or reader in cut:
                    own = cut.get(reader, {})
                    cuts.readers[reader] = tuple(own.get(trial, usual) for trial in range(len(cuts)))
                    moved |= 1 << reader // 3
            together = self.weights.coupled and self.shape.is_head(stage[0]) and (moved or lost & whole)
            cuts.moved |= whole if together else moved
        return cuts

    def _allocate(self, cuts: Cuts) -> int:
        """Heads with the same readers share a slot. Returns how many slots the pool needs."""
        masks, end = {mask for masks in cuts.readers.values() for mask in masks}, self.free
        for stage in self.stages:
            if moved := [node for node in stage if cuts.moved >> node & 1]:
                whole = sum(1 << node for node in moved)
                seen = sorted({mask & whole for mask in masks})
                alike = grouped(((self.where[n], *(mask >> n & 1 for mask in seen)), n) for n in moved)
                for nodes in alike.values():
                    cuts.slots[sum(1 << node for node in nodes)], end = end, end + len(cuts)
        return end

    def _run(self, cuts: Cuts) -> Tensor:
        for stage in self.stages:
            if moved := [node for node in stage if cuts.moved >> node & 1]:
                step = self._heads if self.shape.is_head(stage[0]) else self._mlp
                step(cuts, (stage[0] - 1) // self.shape.stride, moved)
        reader = 3 * self.shape.logits
        masks = cuts.readers.get(reader, (self.inputs[reader],) * len(cuts))
        return self._read(cuts, [masks], self.replaced[-1].out, self.layout.last)[:, 0].transpose(0, 1)

    def _terms(self, mask: int) -> Terms:
        """The parent's sum over these sources, from the kept sum that is nearest to it."""
        near = min([0, *self.sums], key=lambda known: (known ^ mask).bit_count())
        terms = [(self.slots[node], 1 if mask >> node & 1 else -1) for node in members(near ^ mask)]
        return [(self.sums[near], 1), *terms] if near else terms

    def _add_up(self, sums: Sequence[Terms], rows: Tensor) -> Tensor:
        """[row, sum, d_model]. Going row by row keeps each row's slots in the processor's cache."""
        device, flat = self.weights.device, [term for terms in sums for term in terms]
        slots, signs = indices(list(zip(*flat, strict=True)), device)
        firsts = indices([0, *accumulate(map(len, sums))][:-1], device)
        starts = torch.arange(0, len(rows) * len(flat), len(flat), device=device)[:, None] + firsts
        total = functional.embedding_bag(
            (rows[:, None] + slots * self.layout.n_live).flatten(),
            self.pool.flatten(0, 1),
            starts.flatten(),
            mode="sum",
            per_sample_weights=signs.to(self.pool.dtype).repeat(len(rows)),
        )
        return total.unflatten(0, starts.shape)

    def _read(self, cuts: Cuts, readers: Sequence[Masks], stream: Tensor, rows: Tensor) -> Tensor:
        """[row, reader, trial, d_model]: the inputs of readers that start from this replacement stream."""
        for mask in sorted(self.to_keep.intersection(masks[0] for masks in readers)):
            slot = self.free - KEPT_SUMS + len(self.sums)
            self.pool[slot] = self._add_up([self._terms(mask)], self.layout.rows(EVERYWHERE).numbers)[:, 0]
            self.sums[mask] = slot
            self.to_keep.remove(mask)
        self.pool[0].index_copy_(0, rows, stream.index_select(0, rows))
        sums = [
            [(0, 1), *self.terms(mask), *((slot + trial, 1) for n, slot in cuts.slots.items() if n & mask)]
            for masks in readers
            for trial, mask in enumerate(masks)
        ]
        return self._add_up(sums, rows).unflatten(1, (len(readers), len(cuts)))

    def _write(self, cuts: Cuts, nodes: int, where: Where, change: Tensor) -> None:
        """`change` is [trial, row, d_model]."""
        first = self.slots[nodes.bit_length() - 1] if self.settling else cuts.slots[nodes]
        if self.settling and where != EVERYWHERE:  # a kept sum reads every row
            self.pool[first].zero_()
        self.pool[first : first + len(cuts), self.layout.rows(where).at] = change.to(self.pool.dtype)

    def _mlp(self, cuts: Cuts, layer: int, moved: list[int]) -> None:
        [node], before = moved, self.layers[layer]
        rows = self.layout.rows(self.where[node])
        stream = self._read(cuts, [cuts.readers[3 * node]], before.mlp_in, rows.numbers)
        out = ops.run_mlp(self.weights.layers[layer].mlp, stream.flatten(0, 2))
        out = out.unflatten(0, (len(rows), -1)).transpose(0, 1)
        self._write(cuts, 1 << node, self.where[node], out - before.mlp_out[rows.at])
        if self.settling:
            self.layers[layer] = replace(before, mlp_out=_own(before.mlp_out))
            self.layers[layer].mlp_out[rows.at] = out[0]

    def _heads(self, cuts: Cuts, layer: int, moved: list[int]) -> None:
        attention, before = self.weights.layers[layer].attention, self.layers[layer]
        device, first = self.weights.device, self.shape.head(layer, 0)
        which = indices([[kind * self.shape.n_heads + n - first for n in moved] for kind in range(3)], device)
        qkv = before.qkv[which][:, :, None].repeat(1, 1, len(cuts), 1, 1)  # [kind, head, trial, row, d_head]
        self._project(cuts, layer, moved, qkv)
        entries = torch.arange(qkv.shape[:3].numel(), device=device).view(qkv.shape[:3])
        if self.settling:
            z = _own(before.z)
            raw_z = _own(before.raw_z) if attention.post_norm else z
            self.layers[layer] = replace(before, qkv=_own(before.qkv), z=z, raw_z=raw_z)
            self.layers[layer].qkv[which] = qkv[:, :, 0]
        for where, nodes in grouped((self.where[node], node) for node in moved).items():
            rows, heads = self.layout.rows(where), indices([node - first for node in nodes], device)
            theirs = entries[:, indices([*map(moved.index, nodes)], device)].flatten(1)
            raw_z = ops.attend(attention, qkv.flatten(0, 2), theirs, rows, self.layout)
            z = raw_z = raw_z.unflatten(0, (len(nodes), -1))  # [head, trial, row, d_head]
            if attention.post_norm:
                z = raw_z * self._post_norm_scale(cuts, layer, nodes, raw_z)
            self._write_heads(cuts, layer, nodes, z - before.z[:, rows.at][heads][:, None])
            if self.settling:
                self.layers[layer].raw_z[heads[:, None], rows.numbers] = raw_z[:, 0]
                self.layers[layer].z[heads[:, None], rows.numbers] = z[:, 0]

    def _project(self, cuts: Cuts, layer: int, moved: list[int], qkv: Tensor) -> None:
        """Bring the q, k and v that the cuts reach up to date."""
        attention, device = self.weights.layers[layer].attention, self.weights.device
        first = self.shape.head(layer, 0)
        reached = grouped(
            (EVERYWHERE if kind else self.where[node], (cuts.readers[3 * node + kind], (kind, number)))
            for kind in range(3)
            for number, node in enumerate(moved)
            if 3 * node + kind in cuts.readers
        )
        for where, readers in reached.items():
            rows, alike = self.layout.rows(where), grouped(readers)
            streams = self._read(cuts, list(alike), self.replaced[layer].attention_in, rows.numbers)
            normed = ops.normalize(streams, attention.norm).unbind(1)
            for x, users in zip(normed, alike.values(), strict=True):
                wanted = [attention.projection(kind, moved[number] - first) for kind, number in users]
                needed = sorted(set(wanted))
                which, x = indices(needed, device), x.flatten(0, 1)
                matrices = attention.w_qkv if len(needed) == len(attention.w_qkv) else attention.w_qkv[which]
                out = ops.linear(x, Linear(matrices.flatten(0, 1))).unflatten(1, (len(needed), -1))
                out = out + attention.b_qkv[which]
                if attention.wide_norms:
                    out *= ops.wide_scales(attention, x)[:, which]
                parts = out.unflatten(0, (len(rows), -1)).transpose(0, 2)  # [projection, trial, row, d_head]
                for (kind, number), projection in zip(users, wanted, strict=True):
                    qkv[kind, number, :, rows.at] = parts[needed.index(projection)]

    def _post_norm_scale(self, cuts: Cuts, layer: int, nodes: list[int], raw_z: Tensor) -> Tensor:
        """[trial, row, 1]: one over the norm's divisor, over its heads and the others' replacements."""
        attention, device = self.weights.layers[layer].attention, self.weights.device
        assert attention.post_norm
        replaced = self.replaced[layer].raw_z[:, self.layout.rows(self.where[nodes[0]]).at]
        mixed = replaced[:, None].repeat(1, len(cuts), 1, 1)
        heads = indices([node - self.shape.head(layer, 0) for node in nodes], device)
        kept = indices([[kept >> node & 1 for kept in cuts.nodes] for node in nodes], device)
        mixed[heads] = raw_z.where(kept[..., None, None] > 0, mixed[heads])
        total = ops.sum_heads(attention, mixed.flatten(1, 2))
        return ops.inverse_rms(total, attention.post_norm.eps).unflatten(0, (len(cuts), -1))

    def _write_heads(self, cuts: Cuts, layer: int, nodes: list[int], change: Tensor) -> None:
        """`change` is [head, trial, row, d_head]."""
        attention, device = self.weights.layers[layer].attention, self.weights.device
        whole, first = sum(1 << node for node in nodes), self.shape.head(layer, 0)
        for bundle in [1 << n for n in nodes] if self.settling else [n for n in cuts.slots if n & whole]:
            some = list(members(bundle))
            x = change[indices([*map(nodes.index, some)], device)].permute(1, 2, 0, 3).flatten(2)
            matrices = attention.w_out[indices([node - first for node in some], device)]
            out = ops.linear(x.flatten(0, 1), Linear(matrices.flatten(0, 1).T)).unflatten(0, x.shape[:2])
            self._write(cuts, bundle, self.where[some[0]], ops.with_gain(attention, out))


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
