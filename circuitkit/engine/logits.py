"""Logits at every position, as [example, position, vocab]. Padding repeats an example's last position."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.units.splitter import Splitter, units_in
from circuitkit.prompts.example import Example


@torch.no_grad()
def circuit_logits(
    model: Network,
    examples: Sequence[Example],
    circuit: Circuit,
    replacer: Replacer,
    splitter: Splitter | None = None,
) -> Tensor:
    width = max(len(example.clean) for example in examples)
    runner = GatedRunner(splitter or Splitter(model, units_in([circuit])), [replacer.live(circuit)])

    def final_streams(some: list[Example]) -> Tensor:
        layout = replacer.lay_out(some, model.device)
        padding = layout.grid[:, -1:].expand(-1, width - layout.grid.shape[1])
        return runner.every_stream(layout, replacer)[torch.cat([layout.grid, padding], dim=1)]

    streams = torch.empty(len(examples), width, model.d_model, dtype=model.dtype, device=model.device)
    for numbers, part in map_batches(model, examples, final_streams, runner.floats_a_row):
        streams[numbers] = part
    return model.logits(streams)


@torch.no_grad()
def clean_logits(model: Network, examples: Sequence[Example]) -> Tensor:
    layout = Layout(examples, model.device)
    with exact_matmuls():
        return model.logits(dense.final_stream(model, layout))[layout.grid]
