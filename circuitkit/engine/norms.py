"""Layer norms and RMS norms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width]
    bias: Tensor | None  # [width]
    eps: float
    centre: bool  # LayerNorm if true, else RMSNorm
    active: bool = True  # false where the model has no norm at this place
    held: bool = False  # whether gradients take its divisor for a constant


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
    """Map [..., width] to [..., 1]. `x` is centred already, if the norm does that."""
    size = torch.linalg.vector_norm(x.detach() if norm.held else x, dim=-1, keepdim=True)
    return (size.square() / x.shape[-1] + norm.eps).rsqrt()
