"""Checking, before any number is reported, that the engine computes the same function as the model."""

import torch
from torch import Tensor

from circuitkit.circuits.circuit import full
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.scoring import circuit_logits
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.interventions import ZERO
from circuitkit.prompts.example import Example

LENGTH = 24
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-2, 0.1


def probe_tokens(vocab: int, context: int) -> tuple[int, ...]:
    """Low ids are common tokens, on which a trained model is numerically tame."""
    return tuple((257 + 37 * i * i) % min(vocab, 2000) for i in range(min(LENGTH, context)))


def check(weights: Weights, tokens: tuple[int, ...], expected: Tensor) -> None:
    """Compare the full circuit with `expected` [position, vocab], the model's own logits.

    The tolerance is relative to the logits' spread. Rounding in float32 reaches a tenth of it on Pythia.
    """
    ours = circuit_logits(weights, [Example(tokens, tokens)], full(weights.shape), Replacer(ZERO.name))[0]
    ours, expected = (x.double().cpu() - x.double().cpu().mean(-1, keepdim=True) for x in (ours, expected))
    if not expected.isfinite().all():
        raise InputError("the model's own logits are not finite on a probe. Check its weights.")
    error = float(torch.linalg.norm(ours - expected) / torch.linalg.norm(expected).clamp(min=1e-12))
    half = weights.layers[0].attention.w_out.dtype.itemsize < 4
    if not error <= (HALF_PRECISION_TOLERANCE if half else TOLERANCE):
        raise InputError(
            f"the full circuit's logits differ from the model's own by {error:.1%} on a probe, so the model "
            "does something that the engine does not. "
            + ("Use float32, in case it is rounding." if half else "Use another model, and report this one.")
        )
