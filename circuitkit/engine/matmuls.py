"""Matrix products, in the precision that was asked for and by the fastest call that this processor has."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

# Name -> the function, and oneDNN's name and algorithm for it.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "none": (lambda x: x, "none", ""),
    "gelu": (functional.gelu, "gelu", "none"),
    "gelu_tanh": (partial(functional.gelu, approximate="tanh"), "gelu", "tanh"),
    "relu": (functional.relu, "relu", ""),
    "silu": (functional.silu, "swish", ""),
}
USUAL_ROWS = 256
_PROCESSOR = torch.cpu.get_capabilities()
# With only AVX2, oneDNN gains on MKL only for few rows of a matrix in its own order, with no activation.
ONLY_AVX2 = torch.backends.mkl.is_available() and not _PROCESSOR.get("avx512_f")
# For many small matmuls MKL is the faster, except on AMD's processors with AVX-512, which it does not use.
MKL_IS_FAST = ONLY_AVX2 or (torch.backends.mkl.is_available() and "Intel" in _PROCESSOR.get("cpu_name", ""))


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    packed: Tensor | None = None  # the weight again, in the order that oneDNN reads it


def plain_linear(x: Tensor, layer: Linear, activation: str = "none") -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(layer.weight.dtype)
    return ACTIVATIONS[activation][0](functional.linear(x.to(layer.weight.dtype), layer.weight, bias))


def linear(x: Tensor, layer: Linear, activation: str = "none") -> Tensor:
    """Map [row, in] to [row, out], in the weight's dtype. On a CPU, oneDNN does it in one faster pass."""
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


def batched(x: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """Return [n, row, in] @ [n, in, out]. `out` may have more precision than the matrices."""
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
