"""GPT-NeoX and Pythia: partial rotary embeddings and, usually, parallel layers."""

from typing import Any

from circuitkit.backends.fast.components import FastMlp, Rotary
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.engine.matmuls import Linear
from circuitkit.models.families import _parts as parts


def read(model: Any) -> Weights:
    body, config = model.gpt_neox, model.config
    rotary = parts.rotary(body.rotary_emb)
    return Weights(
        bare(body.embed_in).weight.detach(),
        tuple(_layer(bare(module), config, rotary) for module in body.layers),
        parts.layer_norm(body.final_layer_norm),
        parts.linear(model.lm_head),
        parallel=config.use_parallel_residual,
    )


def _layer(module: Any, config: Any, rotary: Rotary) -> FastLayer:
    heads, mlp, n_heads = bare(module.attention), bare(module.mlp), config.num_attention_heads
    qkv = parts.split_qkv(module.attention) or [_by_kind(parts.linear(heads.query_key_value), n_heads)]
    norm, out = parts.layer_norm(module.input_layernorm), parts.linear(heads.dense)
    up, down = parts.linear(mlp.dense_h_to_4h), parts.linear(mlp.dense_4h_to_h)
    return FastLayer(
        parts.attention(norm, qkv, out, n_heads, scale=heads.scaling, rotary=rotary),
        FastMlp(parts.layer_norm(module.post_attention_layernorm), up, down, parts.activation(config)),
    )


def _by_kind(fused: Linear, n_heads: int) -> Linear:
    """The checkpoint keeps each head's q, k and v together."""

    def reorder(rows: Any) -> Any:
        return None if rows is None else rows.unflatten(0, (n_heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    return Linear(reorder(fused.weight), reorder(fused.bias))
