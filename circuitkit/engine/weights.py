"""A transformer as plain tensors, in one form for every model family."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit.circuits.shape import Shape
from circuitkit.engine.memory import Sizes


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width]
    bias: Tensor | None  # [width]
    eps: float
    centre: bool  # LayerNorm if true, else RMSNorm
    active: bool = True  # false where the model has no norm at this place
    held: bool = False  # whether gradients take its divisor for a constant


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    packed: Tensor | None = None  # the weight again, in the order that oneDNN reads it


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [rotated width / 2]
    gain: float = 1.0


@dataclass(frozen=True)
class Attention:
    norm: Norm
    w_qkv: Tensor  # [head + 2 * kv_head, d_head, d_model]: queries, then keys, then values
    b_qkv: Tensor  # [head + 2 * kv_head, d_head]
    w_out: Tensor  # [head, d_head, d_model]
    b_out: Tensor | None  # [d_model]
    scale: float
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    window: int | None = None
    soft_cap: float | None = None
    post_norm: Norm | None = None  # an RMSNorm on the sum of the heads
    wide_norms: tuple[Norm, ...] = ()  # RMSNorms across all heads' q, and across all their k

    def projection(self, kind: int, head: int) -> int:
        """Where `w_qkv` holds a query head's q (0), k (1) or v (2)."""
        n_heads = len(self.w_out)
        n_kv = (len(self.w_qkv) - n_heads) // 2
        return head if kind == 0 else n_heads + (kind - 1) * n_kv + head // (n_heads // n_kv)

    def of_kind(self, kind: int) -> slice:
        """Where `w_qkv` holds every q (0), k (1) or v (2)."""
        return slice(self.projection(kind, 0), self.projection(kind, len(self.w_out) - 1) + 1)


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    up: Linear
    down: Linear
    activation: str  # a key of ops.ACTIVATIONS
    gate: Linear | None = None
    post_norm: Norm | None = None
    hidden_norm: Norm | None = None
    by_relevance: bool = False  # whether gradients follow the rules of `relevance`


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # [vocab, d_model]
    layers: tuple[Layer, ...]
    final_norm: Norm
    unembedding: Linear
    position_embedding: Tensor | None = None  # [context, d_model]
    embedding_scale: float = 1.0
    parallel: bool = False
    soft_cap: float | None = None
    attention_only: bool = False  # its layers' MLPs write nothing, and are no nodes

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(
            self.shape,
            self.d_model,
            self.d_head,
            self.d_mlp,
            len(self.embedding),
            self.coupled,
            self.dtype.itemsize,
        )

    @cached_property
    def shape(self) -> Shape:
        return Shape(
            len(self.layers), len(self.layers[0].attention.w_out), self.parallel, not self.attention_only
        )

    @property
    def d_model(self) -> int:
        return self.embedding.shape[1]

    @property
    def d_head(self) -> int:
        return self.layers[0].attention.w_out.shape[1]

    @property
    def d_mlp(self) -> int:
        return len(self.layers[0].mlp.up.weight)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of sums and norms. The layers' matrices may have less."""
        return self.final_norm.weight.dtype

    @property
    def coupled(self) -> bool:
        """Whether a norm after attention makes each head's output depend on its neighbours."""
        return self.layers[0].attention.post_norm is not None

    @cached_property
    def n_bytes(self) -> int:
        """A tensor that is used twice counts once. A packed copy counts as its matrix does."""
        sizes = {}
        for tensor in _tensors_in(self):
            place = id(tensor) if tensor.is_mkldnn else tensor.data_ptr()
            sizes[place] = tensor.numel() * tensor.element_size()
        return sum(sizes.values())

    def to(self, device: torch.device, dtype: torch.dtype) -> "Weights":
        """The layers' matrices in `dtype`, and everything else in at least float32."""
        wide = torch.promote_types(dtype, torch.float32)
        moved: dict[tuple[int, torch.Size], Tensor] = {}  # tied embeddings stay one tensor

        def move(part: Any, narrow: bool) -> Any:
            if isinstance(part, Tensor):
                key = (part.data_ptr(), part.shape)
                if key not in moved:
                    moved[key] = part.to(device, dtype if narrow and part.ndim > 1 else wide)
                return moved[key]
            if isinstance(part, tuple):
                return tuple(move(layer, True) for layer in part)
            if is_dataclass(part) and not isinstance(part, type):
                parts = {
                    f.name: move(getattr(part, f.name), narrow and f.name != "b_qkv") for f in fields(part)
                }
                return replace(part, **parts)
            return part

        result: Weights = move(self, False)
        return result


def _tensors_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for inner in part:
            yield from _tensors_in(inner)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors_in(getattr(part, field.name))
