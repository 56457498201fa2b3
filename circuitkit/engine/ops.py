"""The arithmetic of a transformer, shared by the dense and the sparse forward pass."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.weights import Attention, Linear, Mlp, Norm, Rotary, Weights

log = logging.getLogger(__name__)

# Name -> the function, and oneDNN's name and algorithm for it.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "none": (lambda x: x, "none", ""),
    "gelu": (functional.gelu, "gelu", "none"),
    "gelu_tanh": (partial(functional.gelu, approximate="tanh"), "gelu", "tanh"),
    "relu": (functional.relu, "relu", ""),
    "silu": (functional.silu, "swish", ""),
}
USUAL_ROWS, VOCAB_ROWS = 256, 2048
MAX_SCORES = 1 << 22  # long prompts attend a few heads at a time
MAX_PACKED_BYTES = 384 << 20
_PROCESSOR = torch.cpu.get_capabilities()
# With only AVX2, oneDNN gains on MKL only for few rows of a matrix in its own order, with no activation.
ONLY_AVX2 = torch.backends.mkl.is_available() and not _PROCESSOR.get("avx512_f")
# For many small matmuls MKL is the faster, except on AMD's processors with AVX-512, which it does not use.
MKL_IS_FAST = ONLY_AVX2 or (torch.backends.mkl.is_available() and "Intel" in _PROCESSOR.get("cpu_name", ""))


def plain_linear(x: Tensor, layer: Linear, activation: str = "none") -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(layer.weight.dtype)
    return ACTIVATIONS[activation][0](functional.linear(x.to(layer.weight.dtype), layer.weight, bias))


def linear(x: Tensor, layer: Linear, activation: str = "none") -> Tensor:
    """[row, in] -> [row, out], in the weight's dtype. On a CPU, oneDNN does it in one faster pass."""
    if not len(x) or not (_onednn(layer.weight) or _must_widen(layer.weight)):
        return plain_linear(x, layer, activation)
    function, name, algorithm = ACTIVATIONS[activation]
    if x.requires_grad:
        return function(_Differentiable.apply(x.to(layer.weight.dtype), layer))
    if _must_widen(layer.weight):
        wide = Linear(layer.weight.float(), None if layer.bias is None else layer.bias.float())
        return linear(x.to(layer.weight.dtype), wide, activation).to(layer.weight.dtype)
    if ONLY_AVX2 and activation != "none":
        return _activate(linear(x, layer), activation)
    if ONLY_AVX2 and (len(x) >= USUAL_ROWS // 2 or not layer.weight.is_contiguous()):
        return plain_linear(x, layer)
    weight = layer.weight if layer.packed is None else layer.packed
    out: Tensor = torch.ops.mkldnn._linear_pointwise(
        x.to(weight.dtype), weight, layer.bias, name, [], algorithm
    )
    return out


def _activate(x: Tensor, activation: str) -> Tensor:
    """`x` is used up. Since (1 + tanh(u)) / 2 is sigmoid(2u), GELU needs no tanh, which is slow."""
    if activation != "gelu_tanh":
        return ACTIVATIONS[activation][0](x)
    factor = 2 * math.sqrt(2 / math.pi)
    twice_u = torch.addcmul(x.new_tensor(factor), x, x, value=0.044715 * factor).mul_(x)
    return x.mul_(twice_u.sigmoid_())


class _Differentiable(torch.autograd.Function):
    """oneDNN's call has no gradient of its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Linear) -> Tensor:
        context.backwards = Linear(layer.weight.T)
        return linear(x.detach(), layer)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, context.backwards), None


def pack(layer: Linear) -> Linear:
    """Spare `linear` from reordering the weight at every call, at the price of a second copy."""
    if not _onednn(layer.weight):
        return layer
    return replace(layer, packed=torch.ops.mkldnn._reorder_linear_weight(layer.weight, USUAL_ROWS))


def with_packed_mlps(weights: Weights) -> Weights:
    """A large model is left as it is: its memory is worth more than the tenth of the time that this saves."""

    def packed(mlp: Mlp) -> Mlp:
        return replace(mlp, up=pack(mlp.up), down=pack(mlp.down), gate=mlp.gate and pack(mlp.gate))

    if ONLY_AVX2 or sum(layer.mlp.up.weight.nbytes for layer in weights.layers) > MAX_PACKED_BYTES / 3:
        return weights
    return replace(weights, layers=tuple(replace(layer, mlp=packed(layer.mlp)) for layer in weights.layers))


def _onednn(weight: Tensor) -> bool:
    return weight.is_cpu and onednn_works(weight.dtype)


def _must_widen(weight: Tensor) -> bool:
    """Without the processor's help, bfloat16 matmuls are 7 to 100 times slower than a copy in float32."""
    return weight.is_cpu and weight.dtype == torch.bfloat16 and not onednn_works(weight.dtype)


@cache
def onednn_works(dtype: torch.dtype) -> bool:
    """The calls are private to torch, so they are used only after they have given a known answer."""
    if dtype not in (torch.float32, torch.bfloat16) or not torch.backends.mkldnn.is_available():
        return False
    x, layer = torch.linspace(-1, 1, 32).view(4, 8), Linear(torch.linspace(-2, 1, 24).view(3, 8).to(dtype))
    try:
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, USUAL_ROWS)
        for activation, (_, name, algorithm) in ACTIVATIONS.items():
            fast = torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, None, name, [], algorithm)
            if not torch.allclose(fast, plain_linear(x, layer, activation), rtol=0.02, atol=0.02):
                raise RuntimeError(f"{activation} gives another value")
    except (AttributeError, RuntimeError, TypeError) as error:
        log.warning("This torch's oneDNN calls do not work (%s), so slower plain ones are used.", error)
        return False
    return True


@contextmanager
def exact_matmuls() -> Iterator[None]:
    """float32 means float32, even if the caller has allowed TF32 or autocast."""
    backends = [getattr(torch.backends, name).matmul for name in ("cuda", "mkldnn")]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), ExitStack() as stack:
            if torch.is_autocast_enabled("cuda"):
                stack.enter_context(torch.autocast("cuda", enabled=False))
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if not norm.active:
        return x
    if norm.centre and not norm.held:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    if norm.centre:
        x = x - x.mean(-1, keepdim=True)
    x = x * inverse_divisor(x, norm) * norm.weight
    return x if norm.bias is None else x + norm.bias


def inverse_divisor(x: Tensor, norm: Norm) -> Tensor:
    """[..., width] -> [..., 1]. `x` is centred already, if the norm does that."""
    return inverse_rms(x.detach() if norm.held else x, norm.eps)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """[..., width] -> [..., 1]"""
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()


def embed(weights: Weights, tokens: Tensor) -> Tensor:
    return weights.embedding[tokens].to(weights.dtype) * weights.embedding_scale


def with_positions(weights: Weights, embedded: Tensor, layout: Layout) -> Tensor:
    table = weights.position_embedding
    return embedded if table is None else embedded + table[layout.position].to(weights.dtype)


def run_mlp(mlp: Mlp, stream: Tensor) -> Tensor:
    """[row, d_model] -> [row, d_model]"""
    return after_mlp(mlp, raw_mlp(mlp, stream))


def raw_mlp(mlp: Mlp, stream: Tensor) -> Tensor:
    return linear(neurons(mlp, stream), mlp.down).to(stream.dtype)


def after_mlp(mlp: Mlp, raw: Tensor) -> Tensor:
    return raw if mlp.post_norm is None else normalize(raw, mlp.post_norm)


def neurons(mlp: Mlp, stream: Tensor) -> Tensor:
    """[row, d_model] -> [row, d_mlp]: what the last matrix reads."""
    x = normalize(stream, mlp.norm).to(mlp.up.weight.dtype)
    if mlp.activation == "solu" or mlp.by_relevance:  # which no matmul fuses
        hidden = linear(x, mlp.gate or mlp.up).to(stream.dtype)
        hidden = hidden * _factor(hidden.detach() if mlp.by_relevance else hidden, mlp.activation)
    else:
        hidden = linear(x, mlp.gate or mlp.up, mlp.activation)
    if mlp.gate:
        hidden = hidden * linear(x, mlp.up)
        hidden = (hidden + hidden.detach()) / 2 if mlp.by_relevance else hidden
    return normalize(hidden.to(stream.dtype), mlp.hidden_norm) if mlp.hidden_norm else hidden


def _factor(x: Tensor, activation: str) -> Tensor:
    """The activation is x times this."""
    return x.softmax(-1) if activation == "solu" else ACTIVATIONS[activation][0](x) / x.where(x != 0, 1)


def project_all(attention: Attention, stream: Tensor) -> Tensor:
    """[row, d_model] -> [3 * head, row, d_head]: every query head's q, then their k, then their v."""
    n_heads, d_head, _ = attention.w_out.shape
    flat = linear(normalize(stream, attention.norm), Linear(attention.w_qkv.flatten(0, 1)))
    qkv = flat.unflatten(1, (-1, d_head)) + attention.b_qkv
    if attention.wide_norms:
        q, k, v = (qkv[:, attention.of_kind(kind)].flatten(1) for kind in range(3))
        qkv = torch.cat([*map(normalize, (q, k), attention.wide_norms), v], dim=1).view_as(qkv)
    qkv = qkv.transpose(0, 1)
    shared = qkv[n_heads:]
    return torch.cat([qkv[:n_heads], shared.repeat_interleave(2 * n_heads // len(shared), dim=0)])


def project_each(attention: Attention, inputs: Tensor, matrices: list[int]) -> Tensor:
    """[n, row, d_model] -> [n, row, d_head]: each input through its own matrix of `w_qkv`."""
    which = indices(matrices, inputs.device)
    normed = normalize(inputs.transpose(0, 1), attention.norm).transpose(0, 1)
    out = torch.baddbmm(attention.b_qkv[which, None], normed, attention.w_qkv[which].to(normed.dtype).mT)
    if attention.wide_norms and matrices:
        return out * torch.stack(
            [wide_scales(attention, x)[:, n] for x, n in zip(normed, matrices, strict=True)]
        )
    return out


def wide_scales(attention: Attention, x: Tensor) -> Tensor:
    """[row, d_model] -> [row, projection, d_head]: what the wide norms multiply each q, k and v of `x` by."""
    scales = x.new_ones(len(x), *attention.b_qkv.shape)
    for kind, norm in enumerate(attention.wide_norms):
        whole = linear(x, Linear(attention.w_qkv[attention.of_kind(kind)].flatten(0, 1))).to(x.dtype)
        scales[:, attention.of_kind(kind)] = (inverse_divisor(whole, norm) * norm.weight).unflatten(
            1, (-1, scales.shape[2])
        )
    return scales


def attend(attention: Attention, qkv: Tensor, which: Tensor, rows: RowSet, layout: Layout) -> Tensor:
    """Each head's z at `rows`, as [head, selected, d_head].

    `qkv` is [projection, row, d_head], and `which` [3, head] gives each head's q, k and v in it.
    """
    if (size := rows.queries.numel() * layout.grid.shape[1]) * which.shape[
        1
    ] > MAX_SCORES > size and qkv.is_cpu:
        return torch.cat(
            [attend(attention, qkv, some, rows, layout) for some in which.split(MAX_SCORES // size, 1)]
        )
    flat, starts = qkv.flatten(0, 1), which[..., None, None] * layout.n_rows
    q = functional.embedding(starts[0] + rows.queries, flat)  # [head, example, query, d_head]
    k, v = functional.embedding(starts[1:] + layout.grid, flat)  # [head, example, position, d_head]
    z = attention_pattern(attention, q, k, rows.positions) @ v
    return z.flatten(1, 2).index_select(1, rows.pick)


def attention_pattern(attention: Attention, q: Tensor, k: Tensor, query_positions: Tensor) -> Tensor:
    """[head, example, query, position]. `k` has every position."""
    positions = torch.arange(k.shape[2], device=k.device)
    if attention.q_norm and attention.k_norm:
        q, k = normalize(q, attention.q_norm), normalize(k, attention.k_norm)
    if attention.rotary:
        q, k = _rotate(q, query_positions, attention.rotary), _rotate(k, positions, attention.rotary)
    scores = soft_cap(q @ k.mT * attention.scale, attention.soft_cap)
    distance = query_positions[..., None] - positions
    hidden = distance < 0 if attention.window is None else (distance < 0) | (distance >= attention.window)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    angles = positions[..., None] * rotary.frequencies
    cos, sin = angles.cos() * rotary.gain, angles.sin() * rotary.gain
    half = len(rotary.frequencies)
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def sum_heads(attention: Attention, z: Tensor) -> Tensor:
    """[head, row, d_head] -> [row, d_model], before any norm or bias."""
    return linear(z.transpose(0, 1).flatten(1), Linear(attention.w_out.flatten(0, 1).T)).to(z.dtype)


def with_gain(attention: Attention, out: Tensor) -> Tensor:
    """Apply the weight of a norm after attention. Its divisor is already in z."""
    return out if attention.post_norm is None else out * attention.post_norm.weight


def add_attention(attention: Attention, stream: Tensor, out: Tensor) -> Tensor:
    stream = stream + with_gain(attention, out)
    return stream if attention.b_out is None else stream + attention.b_out


@exact_matmuls()
def logits(weights: Weights, stream: Tensor) -> Tensor:
    """[..., d_model] -> [..., vocab]. An unembedding that is kept narrow is widened a part at a time."""
    if stream.ndim > 2:
        return logits(weights, stream.flatten(0, -2)).unflatten(0, stream.shape[:-1])
    normed, whole = normalize(stream, weights.final_norm), weights.unembedding
    if whole.weight.dtype == normed.dtype:
        return soft_cap(linear(normed, whole), weights.soft_cap)
    raw = torch.cat([_Widened.apply(normed, part) for part in whole.weight.split(VOCAB_ROWS)], dim=1)
    return soft_cap(raw if whole.bias is None else raw + whole.bias, weights.soft_cap)


class _Widened(torch.autograd.Function):
    """Autograd would keep every widened part for the way back."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return linear(x.detach(), Linear(weight.to(x.dtype)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight.to(gradient.dtype), None


def batched(x: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """[n, row, in] @ [n, in, out]. `out` may have more precision than the matrices."""
    if _must_widen(matrices):
        return batched(x.to(matrices.dtype).float(), matrices.float(), out)
    large = len(x) == 1 or x.shape[1] >= USUAL_ROWS // 2  # enough work for a call each
    if large and _onednn(matrices) and not (MKL_IS_FAST and matrices.dtype == torch.float32):
        if len(x) == 1 and out is None:
            return linear(x[0], Linear(matrices[0].T)).to(x.dtype)[None]
        out = x.new_empty(*x.shape[:2], matrices.shape[2]) if out is None else out
        for part, rows, matrix in zip(out, x, matrices, strict=True):
            part.copy_(linear(rows, Linear(matrix.T)))
        return out
    x = x.to(matrices.dtype)
    if out is None or out.dtype == x.dtype:
        return torch.bmm(x, matrices, out=out)
    return out.copy_(torch.bmm(x, matrices))
