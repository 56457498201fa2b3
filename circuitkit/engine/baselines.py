"""The unmodified model: its values on the clean and the corrupt prompts, and what it predicts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.engine import dense
from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.batches import map_batches
from circuitkit.engine.metric import Metric, reader
from circuitkit.engine.network import Network
from circuitkit.prompts.example import Example

TOP_TOKENS = 5


class NextToken(NamedTuple):
    """After a clean prompt."""

    top_tokens: list[int]  # the likeliest
    top_probabilities: list[float]
    answer_rank: int | None  # of its best correct answer, from 1


class Prediction(NamedTuple):
    """This has one example's values, and its `NextToken`."""

    y_clean: float
    y_corrupt: float
    top_tokens: list[int]
    top_probabilities: list[float]
    answer_rank: int | None


@torch.inference_mode()
def score_baselines(
    model: Network, examples: Sequence[Example], metric: Metric, budget: int | None = None
) -> Tensor:
    """Return [2, example]: clean and corrupt, in the weights' precision."""
    values = torch.empty(2, len(examples), dtype=model.dtype)
    for numbers, (part, _) in map_batches(model, examples, partial(_run, model, metric), 0, budget):
        values[:, numbers] = part
    return values


@torch.inference_mode()
def predict(
    model: Network, examples: Sequence[Example], metric: Metric, budget: int | None = None
) -> list[Prediction]:
    def run_batch(batch: list[Example]) -> tuple[Tensor, list[NextToken]]:
        values, streams = _run(model, metric, batch)
        return values, list(map(_next_token, batch, model.logits(streams).cpu()))

    parts, owners = parts_of(examples)
    part_values, guesses = torch.empty(2, len(parts), dtype=torch.float64), dict[int, NextToken]()
    for numbers, (values, next_tokens) in map_batches(model, parts, run_batch, 0, budget):
        part_values[:, numbers] = values.double()
        guesses.update(zip(numbers, next_tokens, strict=True))
    firsts = [guesses[number] for number, part in enumerate(parts) if not part.tail]
    return [
        Prediction(y_clean, y_corrupt, guess.top_tokens, guess.top_probabilities, guess.answer_rank)
        for (y_clean, y_corrupt), guess in zip(added(part_values, owners, 1).T.tolist(), firsts, strict=True)
    ]


def _run(model: Network, metric: Metric, batch: list[Example]) -> tuple[Tensor, Tensor]:
    """Return the values [2, example], and the clean prompts' last streams."""
    read = reader(model, metric, batch)
    clean = dense.last_stream(model, [example.clean for example in batch])
    corrupt = dense.last_stream(model, [example.corrupt for example in batch])
    return torch.stack([read(clean), read(corrupt)]).cpu().to(model.dtype), clean


def _next_token(example: Example, logits: Tensor) -> NextToken:
    correct = list(example.correct)
    rank = 1 + int((logits > logits[correct].max()).sum()) if correct else None
    top = logits.softmax(0).topk(min(TOP_TOKENS, len(logits)))
    return NextToken(top.indices.tolist(), top.values.tolist(), rank)
