"""What the engine asks of a model: a table of layers, each with an attention and an MLP.

A back end says how each component computes. How they are wired into a layer is written once, here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from circuitkit.circuits.shape import VALUE, Shape
from circuitkit.engine.edits import Hook, Step
from circuitkit.engine.layout import Layout, RowSet
from circuitkit.engine.matmuls import Linear, batched, linear
from circuitkit.engine.memory import Sizes
from circuitkit.engine.norms import Norm, inverse_divisor, normalize

if TYPE_CHECKING:
    from circuitkit.engine.scoring import ChosenRunner, Work


class Reader(NamedTuple):
    """One input of one of a layer's heads."""

    head: int
    part: int  # QUERY, KEY or VALUE


class Attention(ABC):
    """A layer's heads. Each has a q, a k and a v of its own, even where the model shares keys and values."""

    w_out: Tensor  # [head, d_head, d_model]
    b_out: Tensor | None  # [d_model]
    post_norm: Norm | None  # an RMS norm on the sum of the heads
    multiplier = 1.0  # of all that it adds to the stream

    @abstractmethod
    def project_all(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to [3 * head, row, d_head]: every head's q, then their k, then their v."""

    @abstractmethod
    def project_each(self, inputs: Tensor, readers: Sequence[Reader]) -> Tensor:
        """Map [reader, row, d_model] to [reader, row, d_head], as if the whole layer read each one's
        input.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, heads: Sequence[int], rows: RowSet, layout: Layout) -> Tensor:
        """From these heads' q, k and v [3 * head, row, d_head], compute their z [head, selected, d_head]."""

    @abstractmethod
    def pattern(self, qkv: Tensor, head: int, at: Tensor, layout: Layout) -> Tensor:
        """From every head's q, k and v, compute one's weights [example, query, key] for the queries `at`."""

    @abstractmethod
    def projections(self, head: int) -> list[Tensor]:
        """Return the matrices of a head's q, k and v."""

    def input_gradients(self, stream: Tensor, gradients: Tensor, readers: Sequence[Reader]) -> Tensor:
        """Carry each reader's gradient [reader, row, d_head] back to its input [reader, row, d_model].

        In a run they all read one stream, so autograd adds them up. Here each reads a copy of its own.
        """
        with torch.enable_grad():
            copies = stream.detach().expand(len(readers), -1, -1).requires_grad_()
            return torch.autograd.grad(self.project_each(copies, readers), copies, gradients)[0]

    def sum_heads(self, z: Tensor) -> Tensor:
        """Map [head, row, d_head] to [row, d_model], before any norm or bias."""
        return linear(z.transpose(0, 1).flatten(1), Linear(self.w_out.flatten(0, 1).T)).to(z.dtype)

    def inverse_divisor(self, z: Tensor) -> Tensor:
        """Map [head, row, d_head] to [row, 1], of the norm after attention."""
        assert self.post_norm
        return inverse_divisor(self.sum_heads(z), self.post_norm)

    def with_gain(self, out: Tensor) -> Tensor:
        """Apply the weight of a norm after attention, whose divisor is already in z, and the multiplier."""
        out = out if self.post_norm is None else out * self.post_norm.weight
        return out if self.multiplier == 1 else out * self.multiplier

    def head_outputs(self, z: Tensor, heads: slice | Tensor = slice(None)) -> Tensor:
        """Map [head, row, d_head] to [head, row, d_model]: what each of these heads adds to the stream."""
        return self.with_gain(batched(z, self.w_out[heads]).to(z.dtype))

    def output(self, z: Tensor, step: Step | None = None) -> Tensor:
        """Map [head, row, d_head] to [row, d_model]. Without a `step`, z is already over any divisor."""
        if self.post_norm and step:
            raw = z

            def normed() -> Tensor:
                return raw * self.inverse_divisor(step.edited(Hook.Z_FOR_NORM, raw, lambda: raw))

            z = step.edited(Hook.Z_NORMED, raw, normed)
        out = self.with_gain(self.sum_heads(z))
        return out if self.b_out is None else out + self.b_out * self.multiplier

    def constant_z(self, like: Tensor) -> Tensor:
        """Return [head, d_head]: z on a stream of zeros [d_model]. Attention weights sum to 1, so that is
        v.
        """
        readers = [Reader(head, VALUE) for head in range(len(self.w_out))]
        return self.project_each(like.new_zeros(len(readers), 1, len(like)), readers)[:, 0]


class Mlp(ABC):
    norm: Norm
    down: Linear
    post_norm: Norm | None
    multiplier = 1.0  # of all that it adds to the stream

    @abstractmethod
    def neurons(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Map [row, d_model] to [row, neuron]: what the last matrix reads, or these neurons of that."""

    @abstractmethod
    def matrices(self) -> list[Tensor]: ...

    @property
    def computes_neurons_apart(self) -> bool:
        """Say whether some neurons cost less than all."""
        return False

    def raw(self, stream: Tensor) -> Tensor:
        return linear(self.neurons(stream), self.down).to(stream.dtype)

    def after(self, raw: Tensor) -> Tensor:
        out = raw if self.post_norm is None else normalize(raw, self.post_norm)
        return out if self.multiplier == 1 else out * self.multiplier

    def output(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to [row, d_model]: what it adds to the stream."""
        return self.after(self.raw(stream))


@dataclass(frozen=True)
class Activations:
    """One layer's values in one run."""

    attention: Attention
    known_qkv: Tensor | None  # if the run computed it
    attention_in: Tensor  # [row, d_model]
    raw_z: Tensor  # [head, row, d_head]
    z: Tensor  # raw_z over the divisor of a norm after attention: a head's output is linear in this
    mlp_in: Tensor  # [row, d_model]
    mlp_out: Tensor  # [row, d_model]
    out: Tensor  # [row, d_model]: the stream after the layer

    @cached_property
    def qkv(self) -> Tensor:
        """Return every head's q, k and v [3 * head, row, d_head]."""
        return self.attention.project_all(self.attention_in) if self.known_qkv is None else self.known_qkv

    def at(self, rows: Tensor) -> "Activations":
        qkv, raw_z = None if self.known_qkv is None else self.known_qkv[:, rows], self.raw_z[:, rows]
        z = raw_z if self.z is self.raw_z else self.z[:, rows]
        streams = (x[rows] for x in (self.mlp_in, self.mlp_out, self.out))
        return Activations(self.attention, qkv, self.attention_in[rows], raw_z, z, *streams)


class Layer(Protocol):
    @property
    def attention(self) -> Attention: ...

    @property
    def mlp(self) -> Mlp: ...


class Network(ABC):
    """A loaded model."""

    layers: Sequence[Layer]
    final_norm: Norm
    unembedding: Linear
    parallel: bool  # whether each MLP reads the stream from before its own layer's heads
    attention_only = False  # if so, its MLPs write nothing, and are no nodes
    logit_multiplier = 1.0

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

    def logits_of(self, tokens: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from streams [..., example, d_model] to the logits of `tokens` [example, k]."""
        return lambda stream: self.logits(stream).gather(-1, tokens.expand(*stream.shape[:-1], -1))

    def faster_runner(self, work: "Work") -> "ChosenRunner | None":
        """Offer a faster way to score these circuits than to edit the forward pass, if there is one."""
        return None

    def run_layer(self, number: int, stream: Tensor, step: Step) -> Tensor:
        """Map [selected, d_model] to [selected, d_model]. A back end may let the model's own layer do
        this.
        """
        return self.wired_layer(number, stream, step)

    def wired_layer(self, number: int, stream: Tensor, step: Step) -> Tensor:
        """Compute a layer from its components. Only what the edits ask for is computed."""
        attention, mlp = self.layers[number].attention, self.layers[number].mlp

        def z() -> Tensor:
            qkv = step.edited(Hook.QKV, stream, lambda: attention.project_all(stream))
            table = step.on_every_row(qkv, lambda others: others.qkv)
            return attention.attend(table, range(len(attention.w_out)), step.rows, step.layout)

        def heads_out() -> Tensor:
            return attention.output(step.edited(Hook.Z, stream, z), step)

        def mlp_out() -> Tensor:
            return mlp.after(step.edited(Hook.MLP_RAW, mlp_in, lambda: mlp.raw(mlp_in)))

        middle = stream + step.edited(Hook.ATTENTION_OUT, stream, heads_out)
        mlp_in = (stream if self.parallel else middle)[:]  # an alias, which has a gradient of its own
        return middle + step.edited(Hook.MLP_OUT, mlp_in, mlp_out)

    @cached_property
    def shape(self) -> Shape:
        n_heads = len(self.layers[0].attention.w_out)
        return Shape(len(self.layers), n_heads, self.parallel, not self.attention_only)

    @cached_property
    def sizes(self) -> Sizes:
        (_, d_head, d_model), vocab = self.layers[0].attention.w_out.shape, len(self.unembedding.weight)
        d_mlp = self.layers[0].mlp.down.weight.shape[1]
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
