"""What the bridge does not say of a module is measured on it: the kind of a norm, or a matrix."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circuitkit.backends.general.hooks import hooked
from circuitkit.backends.general.modules import bare
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.norms import Norm, normalize

LARGE = 1024.0  # an input beside which a norm's epsilon is nothing


class Precision(NamedTuple):
    like: Tensor  # [d_model], with the stream's dtype and device
    is_half: bool  # whether any weights are narrower than that


def plain_linear_of(component: Any) -> Linear | None:
    """Return a module's own weight and bias, or None if it is quantised, adapted or of any other kind."""
    module = bare(component)
    is_transposed = type(module).__name__ == "Conv1D"
    if not (is_transposed or type(module) is torch.nn.Linear) or not module.weight.is_floating_point():
        return None
    weight, bias = module.weight.detach(), module.bias
    return Linear(weight.T if is_transposed else weight, None if bias is None else bias.detach())


def widths_of_linear(component: Any) -> tuple[int, int]:
    """Return the widths of its input and its output."""
    module = bare(component)
    module = getattr(module, "original_module", module)  # of a copy that an adapter has trained
    return (module.nx, module.nf) if hasattr(module, "nf") else (module.in_features, module.out_features)


def measured_linear(component: Any, precision: Precision) -> Linear:
    """Find a linear module's matrix from what it gives for each basis vector."""
    like, width = precision.like, widths_of_linear(component)[0]
    with torch.inference_mode(False), torch.no_grad(), hooked([], precision.is_half):
        basis = torch.eye(width + 1, width, dtype=like.dtype, device=like.device)
        outputs = bare(component)(basis[None])[0]
        bias = outputs[-1].clone()
        return Linear(outputs[:-1].sub_(bias).T, bias if bias.any() else None)


@torch.no_grad()
def measured_norm(component: Any, precision: Precision, held: bool = False) -> Norm:
    """Find a norm's weight and bias, and whether it centres, from what it gives for known inputs."""
    like = precision.like
    if component is None or isinstance(inner := bare(component), torch.nn.Identity):
        return Norm(torch.ones_like(like), None, 0.0, centre=False, active=False)
    shape = like.shape if getattr(inner, "weight", None) is None else inner.weight.shape
    signs = (1 - 2 * (torch.arange(shape[-1], device=like.device) % 2)).to(like.dtype).expand(shape)
    some = torch.linspace(-1, 2, shape[-1], dtype=like.dtype, device=like.device).expand(shape)
    with hooked([], precision.is_half):
        inputs = torch.stack([0 * signs, LARGE * signs, LARGE * (signs + 1), some])
        bias, large, shifted, expected = inner(inputs[None])[0]
    eps = next((float(x) for name in ("eps", "variance_epsilon") if (x := getattr(inner, name, None))), 1e-5)
    centres = torch.allclose(large, shifted, rtol=1e-3, atol=1e-3)
    norm = Norm((large - bias) * signs, bias if bias.any() else None, eps, centres, held=True)
    if not torch.allclose(normalize(some, norm), expected, rtol=1e-3, atol=1e-3):
        raise ValueError(f"its {type(inner).__name__} is neither a layer norm nor an RMS norm")
    return replace(norm, held=held)
