"""Scoring circuits on a loaded model, with no study around it."""

from collections.abc import Sequence

import torch

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine.metric import Metric
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.warm import BatchCache
from circuitkit.prompts.example import Example


def score_circuits(
    model: Network,
    examples: Sequence[Example],
    circuits: Sequence[Circuit],
    replacer: Replacer,
    metric: Metric,
    budget: int | None = None,
    parent: Circuit | None = None,
    warm: BatchCache | None = None,
) -> torch.Tensor:
    values = Session(model, metric, budget).score(examples, circuits, replacer, parent, warm)
    return torch.from_numpy(values).to(model.dtype)
