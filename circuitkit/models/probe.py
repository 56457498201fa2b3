"""Checking, before any number is reported, that the engine computes the same function as the model."""

from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.engine import dense
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network
from circuitkit.errors import InputError
from circuitkit.prompts.example import Example

VERSION = 2  # raise this when the check grows stricter, since a pass is remembered
LENGTH = 24


class Error(NamedTuple):
    """Each can miss what the other sees. A few outlier logits can dominate the norm, as on Pythia; and an
    untrained model's distributions are nearly uniform whatever it computes.
    """

    probability: float  # the share of the next token's probability that moves, on average over the positions
    logits: float  # the norm of their difference, relative to their spread


# Rounding moves 0.02% of the probability in float32, and 1% in bfloat16, on GPT-2, Pythia and SmolLM2.
TOLERANCE, HALF_PRECISION_TOLERANCE = Error(0.005, 0.01), Error(0.05, 0.1)


def probe_tokens(vocab: int, context: int) -> tuple[int, ...]:
    """Choose low ids, since they are common tokens, on which a trained model is numerically tame."""
    return tuple((257 + 37 * i * i) % min(vocab, 2000) for i in range(min(LENGTH, context)))


def check(model: Network, tokens: tuple[int, ...], expected: Tensor) -> None:
    """Compare the full circuit with `expected` [position, vocab], the model's own logits."""
    layout = Layout([Example(tokens, tokens)], model.device)
    with torch.no_grad(), exact_matmuls():
        ours = model.logits(dense.final_stream(model, layout)[layout.grid[0]])
    check_logits(ours, expected, half=model.bytes_a_weight < 4)


def check_logits(ours: Tensor, expected: Tensor, half: bool) -> None:
    ours, expected = ours.cpu().double(), expected.cpu().double()  # in that order: Apple's MPS has no float64
    if not expected.isfinite().all():
        raise InputError("the model's own logits are not finite on a probe. Check its weights.")
    error = _error(ours, expected)
    allowed = HALF_PRECISION_TOLERANCE if half else TOLERANCE
    if not (error.probability <= allowed.probability and error.logits <= allowed.logits):
        raise InputError(
            "the full circuit's predictions differ from the model's own on a probe, in "
            f"{error.probability:.1%} of the probability and by {error.logits:.1%} of the logits, so the "
            "model does something that the engine does not. "
            + ("Use float32, in case it is rounding." if half else "Use another model, and report this one.")
        )


def _error(ours: Tensor, expected: Tensor) -> Error:
    moved = (ours.softmax(-1) - expected.softmax(-1)).abs().sum(-1) / 2
    ours, expected = ours - ours.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    relative = torch.linalg.norm(ours - expected) / torch.linalg.norm(expected).clamp(min=1e-12)
    return Error(float(moved.mean()), float(relative))
