"""Logits at every position, as [example, position, vocab]. Padding repeats an example's last position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.engine import dense, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.compile import compile_all
from circuitkit.engine.layout import Layout
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.runners import CompiledRunner
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


@torch.no_grad()
def circuit_logits(
    weights: Weights, examples: Sequence[Example], circuit: Circuit, replacer: Replacer
) -> Tensor:
    [program] = compile_all(weights, [replacer.live(circuit)], EVERYWHERE)
    runner, width = CompiledRunner(weights, [program]), max(len(example.clean) for example in examples)

    def final_streams(some: list[Example]) -> Tensor:
        layout = replacer.lay_out(some, weights.device)
        batch = runner.prepare(layout, replacer)
        live = batch.run(program, batch.replaced)[:, 0]
        stream = torch.cat([live, batch.replaced[-1].out[layout.n_live :]])
        padding = layout.grid[:, -1:].expand(-1, width - layout.grid.shape[1])
        return stream[torch.cat([layout.grid, padding], dim=1)]

    streams = torch.empty(len(examples), width, weights.d_model, dtype=weights.dtype, device=weights.device)
    for numbers, part in map_batches(weights, examples, final_streams, runner.floats_a_row):
        streams[numbers] = part
    return ops.logits(weights, streams)


@torch.no_grad()
def clean_logits(weights: Weights, examples: Sequence[Example]) -> Tensor:
    layout = Layout(examples, weights.device)
    with ops.exact_matmuls():
        return ops.logits(weights, dense.final_stream(weights, layout))[layout.grid]
