"""Circuits of edges, in which each reader has an input of its own. Only the circuit's nodes are computed.

A reader's input is the replacement run's, plus each source's difference from that run times the edge's gate.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.needed import positions, stages
from circuitkit.circuits.positions import END, EVERYWHERE, Where
from circuitkit.circuits.shape import INPUT, Kind, members, node_of
from circuitkit.engine.components import Reader
from circuitkit.engine.edits import Step
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.lockstep import Pass
from circuitkit.engine.gated.pool import Pool
from circuitkit.engine.layout import indices
from circuitkit.engine.network import Network


@dataclass(frozen=True)
class Stage:
    """A layer's heads, its MLP, or the logits."""

    kind: Kind
    layer: int
    nodes: list[int]
    where: Where  # the positions that bear on the output
    slots: slice  # of the pool, for its nodes. It may read all before them.
    readers: list[int]  # those that have an edge
    edges: slice  # of the circuit's `edge_list`
    cells: Tensor  # [edge]: each one's place in the [reader, slot] matrix, flattened


class Wiring:
    """A circuit's edges, stage by stage."""

    def __init__(self, model: Network, circuit: Circuit, output: Where = END) -> None:
        shape, inputs, device = circuit.shape, circuit.inputs(), model.device
        where = positions(circuit, output, model.coupled)
        self.circuit, self.nodes, self.stages = circuit, [INPUT, *members(circuit.nodes)], list[Stage]()
        slot_of, n_slots, n_edges = {node: slot for slot, node in enumerate(self.nodes)}, 1, 0
        for nodes in [*stages(circuit), [shape.logits]]:
            readers = [reader for node in nodes for reader in shape.readers(node) if inputs[reader]]
            cells = [
                number * n_slots + slot_of[source]
                for number, reader in enumerate(readers)
                for source in members(inputs[reader])
            ]
            first, slots = shape.nodes[nodes[0]], slice(n_slots, n_slots + len(nodes))
            edges = slice(n_edges, n_edges + len(cells))
            needed = reduce(Where.covering, (where[node] for node in nodes))
            self.stages.append(
                Stage(first.kind, first.layer, nodes, needed, slots, readers, edges, indices(cells, device))
            )
            n_slots, n_edges = slots.stop, edges.stop

    def fed(self, gates: Tensor) -> Tensor:
        """Map [..., edge] to [..., slot]: 1 for the nodes that open gates join to the input, and else 0."""
        fed = gates.new_ones(*gates.shape[:-1], 1)
        for stage in self.stages[:-1]:
            by_reader = (_matrix(stage, gates) * fed[..., None, :]).sum(-1)
            owners = indices([stage.nodes.index(node_of(reader)) for reader in stage.readers], gates.device)
            by_node = fed.new_zeros(*fed.shape[:-1], len(stage.nodes)).index_add_(-1, owners, by_reader)
            fed = torch.cat([fed, (by_node > 0).to(fed.dtype)], dim=-1)
        return fed


def _matrix(stage: Stage, gates: Tensor) -> Tensor:
    """Map [..., edge] to [..., reader, slot]."""
    flat = gates.new_zeros(*gates.shape[:-1], len(stage.readers) * stage.slots.start)
    flat = flat.index_copy(-1, stage.cells, gates[..., stage.edges])
    return flat.unflatten(-1, (len(stage.readers), stage.slots.start))


def run(wiring: Wiring, batch: GatedBatch, gates: Tensor, prunes: bool = False) -> Pass:
    """Compute [live row, d_model]: what the logits read. `gates` is [live row, edge].

    If it `prunes`, a node that no open gate feeds gives its replacement. The gates into it still have a
    gradient, so that it can come back.
    """
    layout, live = batch.layout, slice(batch.layout.n_live)
    pool, fed = Pool(batch.input_change, len(wiring.nodes)), gates.new_ones(len(wiring.nodes))
    if prunes:
        fed = wiring.fed(gates.detach().amax(0))
    for stage in wiring.stages[:-1]:
        yield stage.layer
        base, changes = batch.base[stage.layer], pool.read(_matrix(stage, gates))
        is_fed, rows = fed[None, stage.slots, None], layout.rows(stage.where)
        if stage.kind is Kind.HEAD:
            change = _heads(batch, stage, changes + base.attention_in[live, None], is_fed)
        else:
            read = changes[rows.at].sum(1) + base.mlp_in[rows.at]
            if batch.watch:
                batch.watch(stage.layer, rows, read)
            change = (batch.model.layers[stage.layer].mlp.output(read) - base.mlp_out[rows.at])[:, None]
        if stage.where != EVERYWHERE:
            change = change.new_zeros(layout.n_live, *change.shape[1:]).index_copy(0, rows.numbers, change)
        pool.write(change, stage.slots, is_fed)
        del changes  # other circuits may take their turn now
    return batch.base[-1].out[live] + pool.read(_matrix(wiring.stages[-1], gates)).sum(1)


def _heads(batch: GatedBatch, stage: Stage, inputs: Tensor, fed: Tensor) -> Tensor:
    """From its readers' inputs [live row, reader, d_model], find each head's change [selected, head,
    d_model].
    """
    layout, base, shape = batch.layout, batch.base[stage.layer], batch.model.shape
    attention, rows = batch.model.layers[stage.layer].attention, layout.rows(stage.where)
    numbers = [shape.nodes[node].head for node in stage.nodes]
    readers = [Reader(*shape.head_and_part(reader)) for reader in stage.readers]
    heads = indices(numbers, layout.device)
    z = attention.z_of_readers(inputs.transpose(0, 1), readers, numbers, Step(layout, rows, others=base))
    if attention.post_norm:
        replaced = base.raw_z[:, rows.at]
        z = z * attention.inverse_divisor(
            replaced.index_copy(0, heads, torch.lerp(replaced[heads], z, fed.transpose(0, 1)))
        )
    change = z - base.z[heads][:, rows.at]
    return attention.with_gain(torch.bmm(change, attention.w_out[heads].to(z.dtype))).transpose(0, 1)
