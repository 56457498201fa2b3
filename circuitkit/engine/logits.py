"""Logits at every position, as [example, position, vocab]. Padding repeats an example's last position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.engine import dense, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.compile import compile_all
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.layout import Layout
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.runners import CompiledRunner
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


@torch.no_grad()
def circuit_logits(
    weights: Weights,
    examples: Sequence[Example],
    circuit: Circuit,
    replacer: Replacer,
    splitter: Splitter | None = None,
) -> Tensor:
    width, live = max(len(example.clean) for example in examples), replacer.live(circuit)
    runner: GatedRunner | CompiledRunner
    if circuit.is_fine:
        runner = GatedRunner(splitter or Splitter(weights, units_in([circuit])), [live])
    else:
        runner = CompiledRunner(weights, compile_all(weights, [live], EVERYWHERE))

    def final_streams(some: list[Example]) -> Tensor:
        layout = replacer.lay_out(some, weights.device)
        stream = runner.every_stream(layout, replacer)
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
