"""Logits at every position, as [example, position, vocab]. Padding repeats an example's last position."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.layout import Layout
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
    runner = GatedRunner(splitter or Splitter(model, units_in([circuit])), [replacer.live(circuit)])

    def final_stream(some: list[Example]) -> tuple[Layout, Tensor]:
        return (layout := replacer.lay_out(some, model)), runner.every_stream(layout, replacer)

    width = max(len(replacer.prompt(example)) for example in examples)
    return _padded_logits(model, examples, final_stream, runner.floats_a_row, width)


@torch.no_grad()
def clean_logits(model: Network, examples: Sequence[Example]) -> Tensor:
    def final_stream(some: list[Example]) -> tuple[Layout, Tensor]:
        return (layout := Layout(some, model.device)), dense.final_stream(model, layout)

    return _padded_logits(model, examples, final_stream, 0, max(len(example.clean) for example in examples))


def _padded_logits(
    model: Network,
    examples: Sequence[Example],
    final_stream: Callable[[list[Example]], tuple[Layout, Tensor]],
    floats_a_row: int,
    width: int,
) -> Tensor:
    streams = torch.empty(len(examples), width, model.d_model, dtype=model.dtype, device=model.device)
    for numbers, (layout, stream) in map_batches(model, examples, final_stream, floats_a_row):
        padding = layout.grid[:, -1:].expand(-1, width - layout.grid.shape[1])
        streams[numbers] = stream[torch.cat([layout.grid, padding], dim=1)]
    return model.logits(streams)
