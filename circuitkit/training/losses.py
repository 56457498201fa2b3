"""What training lowers, and the examples that each of its steps takes."""

import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from circuitkit.engine import dense
from circuitkit.engine.answers import parts_of
from circuitkit.engine.batches import map_batches
from circuitkit.engine.gated.batch import GatedBatch
from circuitkit.engine.metric import Metric, MetricBatch, Read, Reading, reader
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.errors import InputError
from circuitkit.prompts.example import Example


class Divergence:
    """A `Metric`: the KL from the model's own prediction, on the clean prompts or on the `corrupt` ones."""

    @torch.no_grad()
    def __init__(
        self, model: Network, examples: Sequence[Example], budget: int | None, corrupt: bool = False
    ) -> None:
        self._model, self._side = model, "corrupt" if corrupt else "clean"
        self._streams: dict[tuple[int, ...], Tensor] = {}
        prompts = sorted({getattr(part, self._side) for part in parts_of(examples)[0]})

        def run(batch: list[Example]) -> Tensor:
            return dense.last_stream(model, [example.clean for example in batch])

        for numbers, streams in map_batches(model, [Example(x, x) for x in prompts], run, 0, budget):
            self._streams.update(zip((prompts[number] for number in numbers), streams, strict=True))

    def __call__(self, batch: MetricBatch) -> Reading:
        own = torch.stack([self._streams[getattr(part, self._side)] for part in batch.examples])
        log_own = self._model.logits(own).log_softmax(-1)
        return Reading(lambda logits: (log_own.exp() * (log_own - logits.log_softmax(-1))).sum(-1))


def signed(metric: Metric, sign: int) -> Metric:
    def prepared(batch: MetricBatch) -> Reading:
        value, tokens = metric(batch)
        return Reading(lambda logits: sign * value(logits), tokens)

    return prepared


def drawn(examples: Sequence[Example], seed: int, step: int, size: int) -> list[Example]:
    """Draw a step's examples. Each pass over all of them has an order of its own."""
    size = min(size, len(examples))
    places = (divmod(number, len(examples)) for number in range(step * size, (step + 1) * size))
    return [examples[_order(seed, n_passes, len(examples))[place]] for n_passes, place in places]


@lru_cache(maxsize=2)
def _order(seed: int, n_passes: int, n_examples: int) -> list[int]:
    return random.Random(f"{seed} {n_passes}").sample(range(n_examples), n_examples)


class LastBatch:
    """It keeps a batch's replacement run and reading for the next step, which may have the same examples."""

    def __init__(self) -> None:
        self._kept: tuple[list[Example], GatedBatch, Read] | None = None

    def prepared(
        self, model: Network, parts: list[Example], replacer: Replacer, loss: Metric
    ) -> tuple[GatedBatch, Read]:
        if not self._kept or self._kept[0] != parts:
            self._kept = None  # its memory is freed first
            batch = GatedBatch.of(model, replacer.lay_out(parts, model), replacer)
            self._kept = parts, batch, reader(model, loss, parts)
        return self._kept[1:]


def loss_and_gradients(
    model: Network,
    examples: Sequence[Example],
    replacer: Replacer,
    final_stream: Callable[[GatedBatch], Tensor],
    loss: Metric,
    leaves: Sequence[Tensor],
    floats_a_row: int,
    budget: int | None,
    last: LastBatch | None = None,
) -> tuple[float, list[Tensor]]:
    """Return the mean over the examples, and its gradient at each leaf.

    They go in as many batches as must be. With `last`, the replacements must be those of the call before.
    """

    @torch.enable_grad()
    def work(parts: list[Example]) -> list[Tensor]:
        batch, read = (last or LastBatch()).prepared(model, parts, replacer, loss)
        value = read(final_stream(batch)[batch.layout.last]).sum() / len(examples)
        if not value.requires_grad:  # no gate is on a path to the logits
            return [value, *map(torch.zeros_like, leaves)]
        return [value.detach(), *torch.autograd.grad(value, leaves, materialize_grads=True)]

    totals = [torch.zeros((), device=model.device), *map(torch.zeros_like, leaves)]
    for _, own in map_batches(model, parts_of(examples)[0], work, floats_a_row, budget):
        totals = [total + part for total, part in zip(totals, own, strict=True)]
    if not all(total.isfinite().all() for total in totals):
        raise InputError("a loss or its gradient is NaN or infinite. Check the metric, or use float32.")
    return float(totals[0]), totals[1:]
