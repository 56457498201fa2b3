"""Gemma 3, text only: Gemma 2 with norms on q and k in place of the attention's soft cap."""

from functools import partial
from typing import Any

from circuitkit.backends.fast.weights import Weights
from circuitkit.models.families import gemma2, qwen3

unsupported = gemma2.unsupported


def read(model: Any) -> Weights:
    return gemma2.read(model, partial(qwen3.with_qk_norms, offset=gemma2.NORM_OFFSET))
