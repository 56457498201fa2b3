"""TransformerLens's own small models: attention-only, GELU and SoLU ones, and any built from a config."""

from typing import Any

import torch

from circuitkit.backends.fast.components import FastMlp, Rotary
from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.backends.general.modules import bare
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.norms import Norm
from circuitkit.errors import InputError
from circuitkit.models.families import _parts as parts


def read(model: Any) -> Weights:
    config, embedding = model.cfg, bare(model.tok_embed).weight.detach()
    if model.shortformer or not all(bare(bare(module).attn).causal for module in model.layers):
        raise InputError(
            "the engine does not handle shortformer positions or bidirectional attention. Use another model."
        )
    return Weights(
        embedding,
        tuple(_layer(bare(module), config, embedding[0]) for module in model.layers),
        _norm(model.ln_out, embedding[0]),
        parts.linear(model.head),
        position_embedding=None if model.pos is None else bare(model.pos).weight.detach(),
        soft_cap=_cap(model.output_logits_soft_cap),
        attention_only=config.attn_only,
    )


def _cap(value: float) -> float | None:
    return value if value > 0 else None


def _norm(module: Any, like: torch.Tensor) -> Norm:
    kind = type(module := bare(module)).__name__
    if kind == "Identity":
        return parts.no_norm(like)
    weight, bias = getattr(module, "weight", torch.ones_like(like)), getattr(module, "bias", None)
    return Norm(
        weight.detach(), None if bias is None else bias.detach(), module.eps, centre="RMS" not in kind
    )


def _layer(module: Any, config: Any, like: torch.Tensor) -> FastLayer:
    heads, rotary = bare(module.attn), None
    q, k, v, out = map(parts.linear, (heads.q, heads.k, heads.v, heads.o))
    if heads.rotary is not None:  # its tables have the angles of position 1, twice each
        tables = bare(heads.rotary)
        rotary = Rotary(torch.atan2(tables.sin_cached[1, ::2], tables.cos_cached[1, ::2]))
        q, k = (parts.pairs_apart(x, len(x.weight) // heads.d_head, tables.rotary_dim) for x in (q, k))
    settings = {"scale": 1 / heads.scale, "rotary": rotary, "soft_cap": _cap(heads.attn_scores_soft_cap)}
    attention = parts.attention(_norm(module.ln1, like), [q, k, v], out, heads.n_heads, **settings)
    if config.attn_only:  # an MLP that writes nothing, and that is no node of the model
        nothing = like.new_zeros(1, len(like))
        return FastLayer(
            attention, FastMlp(parts.no_norm(like), Linear(nothing), Linear(nothing.T.contiguous()), "none")
        )
    mlp, norm, activation = (
        bare(module.mlp),
        _norm(module.ln2, like),
        parts.ACTIVATIONS[config.act_fn.lower()],
    )
    if config.gated_mlp:
        up, down, gate = (parts.linear(getattr(mlp, name)) for name in ("in", "out", "gate"))
        return FastLayer(attention, FastMlp(norm, up, down, activation, gate))
    hidden = None if mlp.ln is None else parts.layer_norm(mlp.ln)
    return FastLayer(
        attention,
        FastMlp(norm, parts.linear(mlp.fc_in), parts.linear(mlp.fc_out), activation, hidden_norm=hidden),
    )
