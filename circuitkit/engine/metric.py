"""What the engine asks of a metric. A metric is a function of logits, and never sees the model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.engine import dense
from circuitkit.engine.network import Network
from circuitkit.prompts.example import Example


class Reading(NamedTuple):
    """This says how to get a batch's values from its last logits."""

    value: Callable[[Tensor], Tensor]  # [..., example, token] -> [..., example]
    tokens: Tensor | None = None  # [example, token]: the only logits that it needs; None for all


class MetricBatch(NamedTuple):
    examples: Sequence[Example]
    device: torch.device
    clean_logits: Callable[[], Tensor]  # [example, vocab], of the unmodified model


# A metric is first given the batch, so that it can prepare once what every circuit needs.
Metric = Callable[[MetricBatch], Reading]
Read = Callable[[Tensor], Tensor]  # from last streams [..., example, d_model] to values [..., example]


def reader(model: Network, metric: Metric, examples: Sequence[Example]) -> Read:
    def clean_logits() -> Tensor:
        return model.logits(dense.last_stream(model, [example.clean for example in examples]))

    value, tokens = metric(MetricBatch(examples, model.device, clean_logits))
    logits = model.logits if tokens is None else model.logits_of(tokens)
    return lambda stream: value(logits(stream))
