"""Circuits of edges, in which each reader has an input of its own.

A reader's input is the replacement run's, plus each source's difference from that run times the edge's gate.
Only the circuit's nodes are computed, and only at the positions that bear on the logits.
"""

import torch
from torch import Tensor

from circuitkit.circuits.shape import Kind
from circuitkit.engine.components import Reader
from circuitkit.engine.edits import Step
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.gated.lockstep import Pass
from circuitkit.engine.gated.pool import Pool
from circuitkit.engine.gated.wiring import Stage, Wiring
from circuitkit.engine.layout import indices


def run(wiring: Wiring, batch: GatedBatch, gates: Tensor, prunes: bool = False) -> Pass:
    """Compute [live row, d_model]: what the logits read. `gates` is [live row, edge of the wiring].

    If it `prunes`, a node that no open gate feeds gives its replacement. The gates into it still have a
    gradient, so that it can come back.
    """
    layout, pool = batch.layout, Pool(wiring, batch.layout, gates, batch.input_change)
    fed = wiring.fed(gates.detach().amax(0).tolist()) if prunes else None
    for number, stage in enumerate(wiring.stages[1:-1], start=1):
        yield stage.layer
        base, rows = batch.base[stage.layer], layout.rows(stage.where)
        is_fed = None if fed is None else indices([fed >> x & 1 for x in stage.nodes], layout.device)
        if stage.kind is Kind.HEAD:
            change = _heads(batch, stage, pool.read(number, base.attention_in), is_fed)
        else:
            read = pool.read(number, base.mlp_in)[:, 0] if stage.readers else base.mlp_in[rows.at]
            if batch.watch:
                batch.watch(stage.layer, rows, read)
            change = (batch.model.layers[stage.layer].mlp.output(read) - base.mlp_out[rows.at])[:, None]
        pool.write(number, change, is_fed)
        del change  # other circuits may take their turn now
    stream, logits = batch.base[-1].out, wiring.stages[-1]
    if not logits.readers:
        return stream[: layout.n_live]
    read = pool.read(len(wiring.stages) - 1, stream)[:, 0]
    return stream[: layout.n_live].index_copy(0, layout.rows(logits.where).numbers, read)


def _heads(batch: GatedBatch, stage: Stage, inputs: Tensor, is_fed: Tensor | None) -> Tensor:
    """From its readers' inputs [read, reader, d_model], find each head's change [selected, head, d_model]."""
    layout, base, shape = batch.layout, batch.base[stage.layer], batch.model.shape
    attention, rows = batch.model.layers[stage.layer].attention, layout.rows(stage.where)
    numbers = [shape.nodes[node].head for node in stage.nodes]
    readers = [Reader(*shape.head_and_part(reader)) for reader in stage.readers]
    heads, step = indices(numbers, layout.device), Step(layout, rows, others=base)
    z = attention.z_of_readers(inputs.transpose(0, 1), layout.rows(stage.read_where), readers, numbers, step)
    if attention.post_norm:
        replaced = base.raw_z[:, rows.at]
        own = z if is_fed is None else torch.lerp(replaced[heads], z, is_fed.to(z.dtype)[:, None, None])
        z = z * attention.inverse_divisor(replaced.index_copy(0, heads, own))
    change = z - base.z[heads[:, None], rows.numbers]
    w_out = attention.w_out.index_select(0, heads).to(z.dtype)
    return attention.with_gain(torch.bmm(change, w_out)).transpose(0, 1)
