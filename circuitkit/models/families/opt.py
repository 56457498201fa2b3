"""OPT: learned positions that start at 2, and LayerNorm."""

from collections.abc import Iterator
from typing import Any

from circuitkit.backends.fast.components import FastMlp
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.models.families import _parts as parts


def unsupported(config: Any) -> Iterator[str]:
    if not config.do_layer_norm_before:
        yield "norms on the residual stream itself, as in OPT-350m"
    if config.word_embed_proj_dim != config.hidden_size:
        yield "projected embeddings"
    if config._remove_final_layer_norm or not config.layer_norm_elementwise_affine:
        yield "missing or weightless norms"


def read(model: Any) -> Weights:
    body = model.model.decoder
    positions = bare(body.embed_positions)
    return Weights(
        bare(body.embed_tokens).weight.detach(),
        tuple(_layer(bare(module), model.config) for module in body.layers),
        parts.layer_norm(body.final_layer_norm),
        parts.linear(model.lm_head),
        position_embedding=positions.weight.detach()[positions.offset :],
    )


def _layer(module: Any, config: Any) -> FastLayer:
    heads, (up, down) = bare(module.self_attn), map(parts.linear, (module.fc1, module.fc2))
    qkv = [parts.linear(projection) for projection in (heads.q_proj, heads.k_proj, heads.v_proj)]
    norm, out = parts.layer_norm(module.self_attn_layer_norm), parts.linear(heads.out_proj)
    return FastLayer(
        parts.attention(norm, qkv, out, config.num_attention_heads, scale=heads.scaling),
        FastMlp(parts.layer_norm(module.final_layer_norm), up, down, parts.activation(config)),
    )
