"""Relevance patching (arXiv:2508.21258): the same values, and another backward pass.

A norm's divisor is a constant, an activation is x times the constant act(x) / x, and a gated MLP's product
passes half of its gradient.
"""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from circuitkit.engine.weights import Mlp, Norm, Weights


def by_relevance(weights: Weights) -> Weights:
    """It shares their tensors."""

    def changed(part: Any) -> Any:
        if isinstance(part, Norm):
            return replace(part, held=True)
        if isinstance(part, tuple):
            return tuple(map(changed, part))
        if not is_dataclass(part) or isinstance(part, type):
            return part
        part = replace(part, **{field.name: changed(getattr(part, field.name)) for field in fields(part)})
        return replace(part, by_relevance=True) if isinstance(part, Mlp) else part

    return changed(weights)
