"""What the engine asks of a model: a table of layers, each with heads and an MLP.

A back end says how each component computes. How they are wired into a layer is written once, here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from circuitkit.circuits.shape import Shape
from circuitkit.circuits.units import MlpWidths, widths_of
from circuitkit.engine.components import Heads, Mlp
from circuitkit.engine.edits import Hook, Step
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.memory import Sizes, widest_mlp
from circuitkit.engine.norms import Norm

if TYPE_CHECKING:
    from circuitkit.engine.scoring import ChosenRunner, Work


class Layer(Protocol):
    @property
    def attention(self) -> Heads: ...

    @property
    def mlp(self) -> Mlp: ...


class Network(ABC):
    """A loaded model."""

    layers: Sequence[Layer]
    final_norm: Norm
    unembedding: Linear
    parallel: bool  # whether each MLP reads the stream from before its own layer's heads
    logit_multiplier = 1.0
    longest_short: int | None = None  # longer prompts than this have other rotary tables, at every token
    is_offloaded = False  # whether a layer's weights are fetched when it runs
    is_cache_sound = True  # whether its key-value cache is known to change no value

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Return its nodes. Where a layer lacks heads or an MLP, that component writes nothing."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Map [row] to [row, d_model]: the output of the node `input`."""

    @abstractmethod
    def with_positions(self, embedded: Tensor, layout: Layout) -> Tensor:
        """Add any learned position embeddings, to give the stream before the first layer."""

    @abstractmethod
    def logits(self, stream: Tensor) -> Tensor:
        """Map [..., d_model] to [..., vocab]."""

    @abstractmethod
    def by_relevance(self) -> AbstractContextManager["Network"]:
        """Give the same values with the backward pass of relevance patching (arXiv:2508.21258).

        A norm's divisor is a constant, an activation is x times the constant act(x) / x, and a gated MLP's
        product passes half of its gradient.
        """

    @property
    @abstractmethod
    def n_bytes(self) -> int: ...

    @property
    def bytes_a_weight(self) -> int:
        return self.layers[0].attention.w_out.itemsize

    def scale(self, layer: int) -> float:
        """Return the model's own stream before a layer, over the engine's.

        Some models multiply the whole stream after each layer. The engine's stream has every later such
        factor in it already, so that it is the plain sum of its sources.
        """
        return 1.0

    def is_long(self, length: int) -> bool:
        """Say whether a prompt takes the other rotary tables. Prompts that differ in this run apart."""
        return self.longest_short is not None and length > self.longest_short

    def logits_of(self, tokens: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from streams [..., example, d_model] to the logits of `tokens` [example, k]."""
        return lambda stream: self.logits(stream).gather(-1, tokens.expand(*stream.shape[:-1], -1))

    def faster_runner(self, work: "Work") -> "ChosenRunner | None":
        """Offer a faster way to score these circuits than to edit the forward pass, if there is one."""
        return None

    def run_layer(self, number: int, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        """Map [selected, d_model] to [selected, d_model]. Only what the edits ask for is computed.

        With `wired`, any q, k and v are computed apart from the attention, so that each has a gradient.
        """
        attention, mlp = self.layers[number].attention, self.layers[number].mlp

        def heads_out() -> Tensor:
            return attention.output(
                step.edited(Hook.Z, stream, lambda: attention.z(stream, step, wired)), step
            )

        def mlp_out() -> Tensor:
            return mlp.after(step.edited(Hook.MLP_RAW, mlp_in, lambda: mlp.raw(mlp_in)))

        middle = stream + step.edited(Hook.ATTENTION_OUT, stream, heads_out)
        mlp_in = (stream if self.parallel else middle)[:]  # an alias, which has a gradient of its own
        return middle + step.edited(Hook.MLP_OUT, mlp_in, mlp_out)

    @cached_property
    def d_mlp(self) -> MlpWidths:
        return widths_of([layer.mlp.units for layer in self.layers])

    @cached_property
    def sizes(self) -> Sizes:
        vocab, d_model = self.unembedding.weight.shape
        width = max(layer.attention.n_heads * layer.attention.d_head for layer in self.layers)
        d_head, d_mlp = -(-width // self.shape.n_heads), widest_mlp(self.d_mlp, d_model)
        return Sizes(self.shape, d_model, d_head, d_mlp, vocab, self.coupled, self.dtype.itemsize)

    @property
    def d_model(self) -> int:
        return self.sizes.d_model

    @property
    def device(self) -> torch.device:
        return self.final_norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the precision of sums and norms. The layers' matrices may have less."""
        return self.final_norm.weight.dtype

    @property
    def coupled(self) -> bool:
        """Say whether a norm after attention makes each head's output depend on its neighbours."""
        return any(layer.attention.post_norm for layer in self.layers)
