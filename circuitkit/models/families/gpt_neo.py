"""GPT-Neo: GPT-2 with unscaled attention, and a window on some layers."""

from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts
from circuitkit.models.families import gpt2


def read(model: Any) -> Weights:
    return gpt2.read(model, _layer)


def _layer(module: Any, config: Any) -> FastLayer:
    heads, mlp = bare(bare(module.attn).attention), bare(module.mlp)
    qkv = [parts.linear(projection) for projection in (heads.q_proj, heads.k_proj, heads.v_proj)]
    norm, out = parts.layer_norm(module.ln_1), parts.linear(heads.out_proj)
    window = config.window_size if heads.attention_type == "local" else None
    return FastLayer(
        parts.attention(norm, qkv, out, config.num_attention_heads, scale=1.0, window=window),
        FastMlp(
            parts.layer_norm(module.ln_2),
            parts.linear(mlp.c_fc),
            parts.linear(mlp.c_proj),
            parts.activation(config),
        ),
    )
