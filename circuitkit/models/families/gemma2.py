"""Gemma 2: norms before and after attention and the MLP, scaled embeddings, soft caps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts
from circuitkit.models.families import llama

NORM_OFFSET = 1.0  # Gemma stores a norm's weight less one


def unsupported(config: Any) -> Iterator[str]:
    if config.attention_bias:
        yield "an attention bias under a norm"


def _with_soft_cap(layer: FastLayer, module: Any) -> FastLayer:
    cap = bare(module.self_attn).attn_logit_softcapping
    return replace(layer, attention=replace(layer.attention, soft_cap=cap))


def read(model: Any, adjust: llama.Adjust = _with_soft_cap) -> Weights:
    def with_post_norms(layer: FastLayer, module: Any) -> FastLayer:
        before, after = (
            parts.rms_norm(norm, model.config.rms_norm_eps, NORM_OFFSET)
            for norm in (module.pre_feedforward_layernorm, module.post_feedforward_layernorm)
        )
        # `post_attention_layernorm` is the MLP's norm in Llama, but here it does what its name says.
        attention = replace(layer.attention, post_norm=layer.mlp.norm)
        return adjust(FastLayer(attention, replace(layer.mlp, norm=before, post_norm=after)), module)

    return replace(
        llama.read(model, with_post_norms, NORM_OFFSET),
        embedding_scale=float(bare(model.model.embed_tokens).embed_scale),
        soft_cap=model.config.final_logit_softcapping,
    )
