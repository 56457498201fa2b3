"""A transformer as plain tensors: the fast back end's `Network`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from circuitkit.backends.fast.components import FastAttention, FastMlp, soft_cap
from circuitkit.backends.fast.runners import choose_runner
from circuitkit.circuits.shape import Shape
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import ONLY_AVX2, Linear, exact_matmuls, linear, pack
from circuitkit.engine.network import Network
from circuitkit.engine.norms import Norm, normalize
from circuitkit.engine.scoring import ChosenRunner, Work

VOCAB_ROWS = 2048
MAX_PACKED_BYTES = 384 << 20


@dataclass(frozen=True)
class FastLayer:
    attention: FastAttention
    mlp: FastMlp


@dataclass(frozen=True)
class Weights(Network):
    embedding: Tensor  # [vocab, d_model]
    layers: tuple[FastLayer, ...]
    final_norm: Norm
    unembedding: Linear
    position_embedding: Tensor | None = None  # [context, d_model]
    embedding_scale: float = 1.0
    parallel: bool = False
    soft_cap: float | None = None
    attention_only: bool = False  # if so, its MLPs write nothing, and are no nodes

    @cached_property
    def shape(self) -> Shape:
        return Shape(
            len(self.layers), self.layers[0].attention.n_heads, self.parallel, not self.attention_only
        )

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.dtype) * self.embedding_scale

    def with_positions(self, embedded: Tensor, layout: Layout) -> Tensor:
        table = self.position_embedding
        return embedded if table is None else embedded + table[layout.position].to(self.dtype)

    @exact_matmuls()
    def logits(self, stream: Tensor) -> Tensor:
        """An unembedding that is kept narrow is widened a part at a time."""
        if stream.ndim > 2:
            return self.logits(stream.flatten(0, -2)).unflatten(0, stream.shape[:-1])
        normed, whole = normalize(stream, self.final_norm), self.unembedding
        if whole.weight.dtype == normed.dtype:
            return soft_cap(linear(normed, whole), self.soft_cap)
        raw = torch.cat([_Widened.apply(normed, part) for part in whole.weight.split(VOCAB_ROWS)], dim=1)
        return soft_cap(raw if whole.bias is None else raw + whole.bias, self.soft_cap)

    def logits_of(self, tokens: Tensor) -> Callable[[Tensor], Tensor]:
        """Unembed only those tokens' rows."""
        rows, bias = self.unembedding.weight[tokens].to(self.dtype), self.unembedding.bias

        def logits(stream: Tensor) -> Tensor:
            raw = (rows * normalize(stream, self.final_norm)[..., None, :]).sum(-1)
            return soft_cap(raw if bias is None else raw + bias[tokens], self.soft_cap)

        return logits

    def faster_runner(self, work: Work) -> ChosenRunner | None:
        return choose_runner(self, work)

    @contextmanager
    def by_relevance(self) -> Iterator["Weights"]:
        def changed(part: Any, name: str) -> Any:
            if isinstance(part, Norm):
                return replace(part, held=True)
            return True if name == "by_relevance" else _with_each(part, changed)

        yield _with_each(self, changed)

    @cached_property
    def n_bytes(self) -> int:
        """A tensor that is used twice counts once. A packed copy counts as its matrix does."""
        sizes = {}

        def count(part: Any, name: str) -> Any:
            if isinstance(part, Tensor):
                sizes[id(part) if part.is_mkldnn else part.data_ptr()] = part.numel() * part.element_size()
            return _with_each(part, count)

        _with_each(self, count)
        return sum(sizes.values())

    def to(self, device: torch.device, dtype: torch.dtype) -> "Weights":
        """Return a copy with the layers' matrices in `dtype`, and everything else in at least float32."""
        wide = torch.promote_types(dtype, torch.float32)
        moved: dict[tuple[int, torch.Size], Tensor] = {}  # tied embeddings stay one tensor

        def move(part: Any, narrow: bool) -> Any:
            if not isinstance(part, Tensor):
                return _with_each(
                    part, lambda x, name: move(x, (narrow or name == "layers") and name != "b_qkv")
                )
            if (key := (part.data_ptr(), part.shape)) not in moved:
                moved[key] = part.to(device, dtype if narrow and part.ndim > 1 else wide)
            return moved[key]

        return move(self, False)

    def with_packed_mlps(self) -> "Weights":
        """A large model is left as it is: its memory is worth more than the tenth of the time that this
        saves.
        """

        def packed(mlp: FastMlp) -> FastMlp:
            return replace(mlp, up=pack(mlp.up), down=pack(mlp.down), gate=mlp.gate and pack(mlp.gate))

        if ONLY_AVX2 or sum(layer.mlp.up.weight.nbytes for layer in self.layers) > MAX_PACKED_BYTES / 3:
            return self
        return replace(self, layers=tuple(replace(layer, mlp=packed(layer.mlp)) for layer in self.layers))


def _with_each(whole: Any, change: Callable[[Any, str], Any]) -> Any:
    """Return a tuple or a dataclass with each member changed, and anything else as it is."""
    if isinstance(whole, tuple):
        return tuple(change(member, "") for member in whole)
    if is_dataclass(whole) and not isinstance(whole, type):
        return replace(whole, **{x.name: change(getattr(whole, x.name), x.name) for x in fields(whole)})
    return whole


class _Widened(torch.autograd.Function):
    """Autograd would keep every widened part for the way back."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return linear(x.detach(), Linear(weight.to(x.dtype)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight.to(gradient.dtype), None
