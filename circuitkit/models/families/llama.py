"""Llama and SmolLM: RMSNorm, rotary embeddings, grouped queries, gated MLPs. Later families extend it."""

from collections.abc import Callable
from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts

# Takes a layer as Llama would read it, and its module.
Adjust = Callable[[FastLayer, Any], FastLayer]


def read(model: Any, adjust: Adjust = lambda layer, module: layer, norm_offset: float = 0.0) -> Weights:
    modules = [bare(module) for module in model.model.layers]
    return assemble(
        model, [adjust(_layer(module, model, norm_offset), module) for module in modules], norm_offset
    )


def assemble(model: Any, layers: list[FastLayer], norm_offset: float = 0.0) -> Weights:
    norm = parts.rms_norm(model.model.norm, model.config.rms_norm_eps, norm_offset)
    return Weights(
        bare(model.model.embed_tokens).weight.detach(), tuple(layers), norm, parts.linear(model.lm_head)
    )


def _layer(module: Any, model: Any, norm_offset: float) -> FastLayer:
    config, heads, mlp = model.config, bare(module.self_attn), bare(module.mlp)
    first, second = (
        parts.rms_norm(norm, config.rms_norm_eps, norm_offset)
        for norm in (module.input_layernorm, module.post_attention_layernorm)
    )
    tables = bare(model.model.rotary_emb)  # one table, or one for each type of layer
    rotary = parts.rotary(tables, "" if hasattr(tables, "inv_freq") else f"{heads.layer_type}_")
    qkv = [parts.linear(projection) for projection in (heads.q_proj, heads.k_proj, heads.v_proj)]
    settings = {"scale": heads.scaling, "rotary": rotary, "window": getattr(heads, "sliding_window", None)}
    up, down, gate = (parts.linear(projection) for projection in (mlp.up_proj, mlp.down_proj, mlp.gate_proj))
    return FastLayer(
        parts.attention(first, qkv, parts.linear(heads.o_proj), config.num_attention_heads, **settings),
        FastMlp(second, up, down, parts.activation(config), gate),
    )
