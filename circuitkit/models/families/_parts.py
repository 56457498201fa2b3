"""Reading Hugging Face modules into the engine's parts.

Settings come from the modules themselves: TransformerLens's `cfg` is wrong about some of them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from circuitkit.backends.fast.components import FastAttention, Rotary
from circuitkit.backends.general.modules import bare
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.norms import Norm
from circuitkit.models.configs import rotary_settings

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "solu": "solu",
    "solu_ln": "solu",
    "swish": "silu",
}
# The others, `dynamic` and `longrope`, change their frequencies with the prompt's length.
_FIXED_ROTARY = ("default", "linear", "llama3", "yarn")


def _activation_name(config: Any) -> str:
    """A config may have several of these fields. Each family of transformers reads only its own."""
    if config.model_type in ("gpt2", "gpt_neo", "gptj", "opt"):
        return str(config.activation_function)
    is_later_gemma = config.model_type in ("gemma2", "gemma3_text")
    return str(config.hidden_activation if is_later_gemma else config.hidden_act)


def activation(config: Any) -> str:
    return ACTIVATIONS[_activation_name(config)]


def unknown_activation(config: Any) -> Iterator[str]:
    if _activation_name(config) not in ACTIVATIONS:
        yield f"the activation {_activation_name(config)!r}"


def unsupported_in_any_family(config: Any) -> Iterator[str]:
    if getattr(config, "quantization_config", None):
        yield "quantised weights"
    for settings in rotary_settings(config):
        if settings.get("rope_type", "default") not in _FIXED_ROTARY:
            yield f"rotary scaling of type {settings['rope_type']!r}"


def linear(module: Any) -> Linear:
    module = bare(module)
    weight, bias = module.weight.detach(), module.bias
    transposed = getattr(module, "kind", type(module).__name__) == "Conv1D"
    return Linear(weight.T if transposed else weight, None if bias is None else bias.detach())


def layer_norm(module: Any) -> Norm:
    module = bare(module)
    return Norm(module.weight.detach(), module.bias.detach(), module.eps, centre=True)


def rms_norm(module: Any, eps: float, offset: float = 0.0) -> Norm:
    weight = bare(module).weight.detach()
    return Norm(weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset, None, eps, centre=False)


def no_norm(like: torch.Tensor) -> Norm:
    return Norm(torch.ones_like(like), None, 0.0, centre=False, active=False)


def pairs_apart(projection: Linear, n_heads: int, width: int) -> Linear:
    """Reorder each head's first `width` rows: the model rotates neighbours, and the engine halves."""
    d_head = len(projection.weight) // n_heads
    order = [*range(0, width, 2), *range(1, width, 2), *range(width, d_head)]
    rows = [head * d_head + row for head in range(n_heads) for row in order]
    return Linear(projection.weight[rows], None if projection.bias is None else projection.bias[rows])


def rotary(module: Any, prefix: str = "") -> Rotary:
    module = bare(module)
    return Rotary(getattr(module, f"{prefix}inv_freq"), float(getattr(module, f"{prefix}attention_scaling")))


def split_qkv(module: Any) -> list[Linear] | None:
    """TransformerLens splits a fused projection in three, and processes only those copies."""
    if "q" not in module._modules:
        return None
    return [linear(module._modules[name]) for name in "qkv"]


def attention(norm: Norm, qkv: Sequence[Linear], out: Linear, n_heads: int, **settings: Any) -> FastAttention:
    d_model, width = out.weight.shape
    d_head = width // n_heads
    wide = torch.promote_types(out.weight.dtype, torch.float32)
    biases = [
        part.weight.new_zeros(len(part.weight), dtype=wide) if part.bias is None else part.bias
        for part in qkv
    ]
    w_qkv = torch.cat([part.weight for part in qkv]).view(-1, d_head, d_model)
    w_out = out.weight.T.contiguous().view(n_heads, d_head, d_model)
    return FastAttention(norm, w_qkv, torch.cat(biases).view(-1, d_head), w_out, out.bias, **settings)
