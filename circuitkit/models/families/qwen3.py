"""Qwen 3: Llama with a norm on each head's q and k."""

from dataclasses import replace
from typing import Any

from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts
from circuitkit.models.families import llama


def with_qk_norms(layer: FastLayer, module: Any, offset: float = 0.0) -> FastLayer:
    heads, eps = bare(module.self_attn), layer.attention.norm.eps
    q_norm, k_norm = (parts.rms_norm(norm, eps, offset) for norm in (heads.q_norm, heads.k_norm))
    return replace(layer, attention=replace(layer.attention, q_norm=q_norm, k_norm=k_norm))


def read(model: Any) -> Weights:
    return llama.read(model, with_qk_norms)
