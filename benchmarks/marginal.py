"""What one more circuit costs the engine, once the replacements for its examples are in hand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine.batches import map_batches
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Intervention
from circuitkit.engine.scoring import compile_all, held_floats, prepare
from circuitkit.engine.weights import Weights
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example


def intervention(weights: Weights, examples: Sequence[Example], name: str) -> Intervention:
    return Intervention(name, compute_means(weights, examples) if name.startswith("mean") else None)


class Prepared:
    """The batches that `score_circuits` would make for these circuits, kept so as to time each alone."""

    @torch.inference_mode()
    def __init__(
        self, weights: Weights, examples: Sequence[Example], how: Intervention, circuits: Sequence[Circuit]
    ) -> None:
        programs = [compile_all(weights, [circuit])[0] for circuit in circuits]
        batches = map_batches(
            weights,
            examples,
            lambda some: (prepare(weights, some, how, programs), logit_diff(weights, some)),
            held_floats(weights, programs),
        )
        numbers, self._batches = zip(*batches, strict=True)
        self._weights, self._order = weights, torch.tensor([n for some in numbers for n in some]).argsort()

    @torch.inference_mode()
    def score(self, circuit: Circuit) -> Tensor:
        """Compile and run it from nothing: no other circuit's work is reused."""
        [program] = compile_all(self._weights, [circuit])
        values = [read(batch.run(program)[batch.layout.last]) for batch, read in self._batches]
        return torch.cat(values).cpu()[self._order]
