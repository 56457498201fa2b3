"""GPT-2: learned positions, LayerNorm, one fused projection."""

from collections.abc import Callable, Iterator
from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts


def unsupported(config: Any) -> Iterator[str]:
    if config.add_cross_attention:
        yield "cross-attention"


def read(model: Any, layer: Callable[[Any, Any], FastLayer] | None = None) -> Weights:
    body = model.transformer
    return Weights(
        bare(body.wte).weight.detach(),
        tuple((layer or _layer)(bare(module), model.config) for module in body.h),
        parts.layer_norm(body.ln_f),
        parts.linear(model.lm_head),
        position_embedding=bare(body.wpe).weight.detach(),
    )


def _layer(module: Any, config: Any) -> FastLayer:
    heads, mlp = bare(module.attn), bare(module.mlp)
    qkv = parts.split_qkv(module.attn) or [parts.linear(heads.c_attn)]
    norm, out = parts.layer_norm(module.ln_1), parts.linear(heads.c_proj)
    return FastLayer(
        parts.attention(norm, qkv, out, config.num_attention_heads, scale=heads.scaling),
        FastMlp(
            parts.layer_norm(module.ln_2),
            parts.linear(mlp.c_fc),
            parts.linear(mlp.c_proj),
            parts.activation(config),
        ),
    )
