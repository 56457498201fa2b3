"""Llama and SmolLM: RMSNorm, rotary embeddings, grouped queries, gated MLPs. Later families extend it."""

from collections.abc import Callable
from typing import Any

from circuitkit.engine.weights import Block, Mlp, Weights
from circuitkit.models.families import _parts as parts

# Takes a layer's block as Llama would read it, and the layer's module.
Adjust = Callable[[Block, Any], Block]


def read(model: Any, adjust: Adjust = lambda block, layer: block, norm_offset: float = 0.0) -> Weights:
    body, config = model.model, model.config
    layers = [parts.bare(layer) for layer in body.layers]
    return Weights(
        parts.bare(body.embed_tokens).weight.detach(),
        tuple(adjust(_block(layer, model, norm_offset), layer) for layer in layers),
        parts.rms_norm(body.norm, config.rms_norm_eps, norm_offset),
        parts.linear(model.lm_head),
    )


def _block(layer: Any, model: Any, norm_offset: float) -> Block:
    config, heads, mlp = model.config, parts.bare(layer.self_attn), parts.bare(layer.mlp)
    first, second = (
        parts.rms_norm(norm, config.rms_norm_eps, norm_offset)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm)
    )
    tables = parts.bare(model.model.rotary_emb)  # one table, or one for each type of layer
    rotary = parts.rotary(tables, "" if hasattr(tables, "inv_freq") else f"{heads.layer_type}_")
    qkv = [parts.linear(projection) for projection in (heads.q_proj, heads.k_proj, heads.v_proj)]
    settings = {"scale": heads.scaling, "rotary": rotary, "window": getattr(heads, "sliding_window", None)}
    up, down, gate = (parts.linear(projection) for projection in (mlp.up_proj, mlp.down_proj, mlp.gate_proj))
    return Block(
        parts.attention(first, qkv, parts.linear(heads.o_proj), config.num_attention_heads, **settings),
        Mlp(second, up, down, parts.activation(config), gate),
    )
