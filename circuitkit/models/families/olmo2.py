"""OLMo 2: norms after attention and the MLP and none before, and one norm across all heads' q, and k."""

from collections.abc import Iterator
from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts
from circuitkit.models.families import llama


def unsupported(config: Any) -> Iterator[str]:
    if config.attention_bias:
        yield "an attention bias under a norm"


def read(model: Any) -> Weights:
    return llama.assemble(model, [_layer(bare(module), model) for module in model.model.layers])


def _layer(module: Any, model: Any) -> FastLayer:
    config, heads, mlp = model.config, bare(module.self_attn), bare(module.mlp)
    norms = (heads.q_norm, heads.k_norm, module.post_attention_layernorm, module.post_feedforward_layernorm)
    q_norm, k_norm, after_heads, after_mlp = (parts.rms_norm(norm, config.rms_norm_eps) for norm in norms)
    qkv = [parts.linear(projection) for projection in (heads.q_proj, heads.k_proj, heads.v_proj)]
    settings = {
        "scale": heads.scaling,
        "rotary": parts.rotary(model.model.rotary_emb),
        "post_norm": after_heads,
    }
    up, down, gate = (parts.linear(projection) for projection in (mlp.up_proj, mlp.down_proj, mlp.gate_proj))
    none, out = parts.no_norm(after_mlp.weight), parts.linear(heads.o_proj)
    return FastLayer(
        parts.attention(none, qkv, out, config.num_attention_heads, wide_norms=(q_norm, k_norm), **settings),
        FastMlp(none, up, down, parts.activation(config), gate, after_mlp),
    )
