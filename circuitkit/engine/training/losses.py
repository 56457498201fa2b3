"""What training lowers, and the examples that each of its steps takes."""

import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from circuitkit.engine import dense, ops
from circuitkit.engine.answers import parts_of
from circuitkit.engine.batches import map_batches
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.metric import Metric, Read
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.prompts.example import Example


class Divergence:
    """A `Metric`: the KL from the model's own prediction, on the clean prompts or on the `corrupt` ones."""

    @torch.no_grad()
    def __init__(
        self, weights: Weights, examples: Sequence[Example], budget: int | None, corrupt: bool = False
    ) -> None:
        self._side, self._streams = "corrupt" if corrupt else "clean", dict[tuple[int, ...], Tensor]()
        prompts = sorted({getattr(part, self._side) for part in parts_of(examples)[0]})

        def run(batch: list[Example]) -> Tensor:
            return dense.last_stream(weights, [example.clean for example in batch])

        for numbers, streams in map_batches(weights, [Example(x, x) for x in prompts], run, 0, budget):
            self._streams.update(zip((prompts[number] for number in numbers), streams, strict=True))

    def __call__(self, weights: Weights, parts: Sequence[Example]) -> Read:
        own = torch.stack([self._streams[getattr(part, self._side)] for part in parts])
        log_own = ops.logits(weights, own).log_softmax(-1)
        return lambda stream: (log_own.exp() * (log_own - ops.logits(weights, stream).log_softmax(-1))).sum(
            -1
        )


def signed(metric: Metric, sign: int) -> Metric:
    def prepared(weights: Weights, parts: Sequence[Example]) -> Read:
        read = metric(weights, parts)
        return lambda stream: sign * read(stream)

    return prepared


def drawn(examples: Sequence[Example], seed: int, step: int, size: int) -> list[Example]:
    """A step's examples. Each pass over all of them has an order of its own."""
    size = min(size, len(examples))
    places = (divmod(number, len(examples)) for number in range(step * size, (step + 1) * size))
    return [examples[_order(seed, n_passes, len(examples))[place]] for n_passes, place in places]


@lru_cache(maxsize=2)
def _order(seed: int, n_passes: int, n_examples: int) -> list[int]:
    return random.Random(f"{seed} {n_passes}").sample(range(n_examples), n_examples)


def loss_and_gradients(
    weights: Weights,
    examples: Sequence[Example],
    replacer: Replacer,
    final_stream: Callable[[GatedBatch], Tensor],
    loss: Metric,
    leaves: Sequence[Tensor],
    floats_a_row: int,
    budget: int | None,
) -> tuple[float, list[Tensor]]:
    """The mean over the examples, and its gradient at each leaf. They go in as many batches as must be."""

    @torch.enable_grad()
    def work(parts: list[Example]) -> list[Tensor]:
        batch = GatedBatch.of(weights, replacer.lay_out(parts, weights.device), replacer)
        value = loss(weights, parts)(final_stream(batch)[batch.layout.last]).sum() / len(examples)
        return [value.detach(), *torch.autograd.grad(value, leaves, materialize_grads=True)]

    totals = [torch.zeros((), device=weights.device), *map(torch.zeros_like, leaves)]
    for _, own in map_batches(weights, parts_of(examples)[0], work, floats_a_row, budget):
        totals = [total + part for total, part in zip(totals, own, strict=True)]
    if not all(total.isfinite().all() for total in totals):
        raise InputError("a loss or its gradient is NaN or infinite. Check the metric, or use float32.")
    return float(totals[0]), totals[1:]
