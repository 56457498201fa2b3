"""Gemma 1: Llama with scaled embeddings, and norms that store their weight less one."""

from dataclasses import replace
from typing import Any

from circuitkit.backends.fast.weights import Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import gemma2, llama


def read(model: Any) -> Weights:
    scale = float(bare(model.model.embed_tokens).embed_scale)
    return replace(llama.read(model, norm_offset=gemma2.NORM_OFFSET), embedding_scale=scale)
