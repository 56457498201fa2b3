"""GPT-J: parallel layers under one norm, and rotary embeddings on neighbouring pairs."""

from typing import Any

import torch

from circuitkit.backends.fast.components import FastMlp, Rotary
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts

PARALLEL = True


def read(model: Any) -> Weights:
    body = model.transformer
    return Weights(
        bare(body.wte).weight.detach(),
        tuple(_layer(bare(module), model.config) for module in body.h),
        parts.layer_norm(body.ln_f),
        parts.linear(model.lm_head),
        parallel=PARALLEL,
    )


def _layer(module: Any, config: Any) -> FastLayer:
    heads, mlp, norm = bare(module.attn), bare(module.mlp), parts.layer_norm(module.ln_1)
    n_heads, width = config.num_attention_heads, heads.rotary_dim or heads.head_dim
    q, k = (parts.pairs_apart(parts.linear(part), n_heads, width) for part in (heads.q_proj, heads.k_proj))
    rotary = Rotary(10000 ** -(torch.arange(0, width, 2, device=q.weight.device) / width))
    qkv, out = [q, k, parts.linear(heads.v_proj)], parts.linear(heads.out_proj)
    return FastLayer(
        parts.attention(norm, qkv, out, n_heads, scale=1 / heads.scale_attn, rotary=rotary),
        FastMlp(norm, parts.linear(mlp.fc_in), parts.linear(mlp.fc_out), parts.activation(config)),
    )
