"""Phi-3: Mistral with fused projections."""

from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.engine.matmuls import Linear
from circuitkit.models.families import _parts as parts
from circuitkit.models.families import llama


def read(model: Any) -> Weights:
    return llama.assemble(model, [_layer(bare(module), model) for module in model.model.layers])


def _layer(module: Any, model: Any) -> FastLayer:
    config, heads, mlp = model.config, bare(module.self_attn), bare(module.mlp)
    first, second = (
        parts.rms_norm(x, config.rms_norm_eps)
        for x in (module.input_layernorm, module.post_attention_layernorm)
    )
    settings = {
        "scale": heads.scaling,
        "rotary": parts.rotary(model.model.rotary_emb),
        "window": config.sliding_window,
    }
    qkv, out = parts.split_qkv(module.self_attn) or [parts.linear(heads.qkv_proj)], parts.linear(heads.o_proj)
    gate, up = map(Linear, parts.linear(mlp.gate_up_proj).weight.chunk(2))
    return FastLayer(
        parts.attention(first, qkv, out, config.num_attention_heads, **settings),
        FastMlp(second, up, parts.linear(mlp.down_proj), parts.activation(config), gate),
    )
