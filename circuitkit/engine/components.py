"""What the engine asks of a layer's heads and of its MLP. A back end says how each computes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.shape import HEAD_PARTS, VALUE
from circuitkit.circuits.units import MlpUnits
from circuitkit.engine.edits import Hook, Step
from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.matmuls import Linear, batched, linear
from circuitkit.engine.norms import Norm, inverse_divisor, normalize


class Reader(NamedTuple):
    """One input of one of a layer's heads."""

    head: int
    part: int  # QUERY, KEY or VALUE; or 0, if the head has one input


class Heads(ABC):
    """A layer's heads: attention, or whatever mixes tokens in its place.

    A head's z is its slice of what the output projection reads.
    """

    w_out: Tensor  # [head, d_head, d_model]
    b_out: Tensor | None  # [d_model]
    post_norm: Norm | None  # an RMS norm on the sum of the heads
    multiplier = 1.0  # of all that it adds to the stream

    @property
    def n_heads(self) -> int:
        return self.w_out.shape[0]

    @property
    def d_head(self) -> int:
        return self.w_out.shape[1]

    @property
    def remembered_floats(self) -> int:
        """Count what the key-value cache holds for one token."""
        return 2 * self.n_heads * self.d_head

    @abstractmethod
    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        """Map [selected, d_model] to [head, selected, d_head]. `wired` is as in `Network.run_layer`."""

    @abstractmethod
    def z_of_readers(
        self, inputs: Tensor, read: RowSet, readers: Sequence[Reader], heads: Sequence[int], step: Step
    ) -> Tensor:
        """Return these heads' z [head, selected, d_head], if some readers have inputs of their own.

        `inputs` is [reader, row, d_model], at the rows `read`. All else is read as in the step's other run.
        """

    @abstractmethod
    def after_readers(self, run: "Activations") -> Tensor:
        """Return the value of a wired run at which each reader's gradient can still be told apart."""

    @abstractmethod
    def reader_gradients(self, run: "Activations", gradient: Tensor, layout: Layout) -> Tensor:
        """Carry the gradient at `after_readers` back to each reader's input [reader, live row, d_model]."""

    @abstractmethod
    def pattern(self, run: "Activations", head: int, at: Tensor, layout: Layout) -> Tensor | None:
        """Return a head's weights [example, query, key] for the queries `at`, or None if it has none."""

    @abstractmethod
    def projections(self, head: int) -> list[Tensor]:
        """Return the matrices through which this head alone reads the stream."""

    def constant_z(self, like: Tensor) -> Tensor:
        """Return [head, d_head]: the part of z that does not depend on the stream `like` [d_model]."""
        return like.new_zeros(self.n_heads, self.d_head)

    def by_head(self, side_by_side: Tensor) -> Tensor:
        """Map [row, head * d_head] to [head, row, d_head]."""
        return side_by_side.unflatten(1, (self.n_heads, self.d_head)).transpose(0, 1)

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


class Attention(Heads):
    """Heads that each have a q, a k and a v of their own, even where the model shares keys and values."""

    @abstractmethod
    def project_all(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to [3 * head, row, width]: every head's q, then their k, then their v."""

    @abstractmethod
    def project_each(self, inputs: Tensor, readers: Sequence[Reader]) -> Tensor:
        """Map [reader, row, d_model] to [reader, row, width], as if the whole layer read each input."""

    @abstractmethod
    def attend(self, qkv: Tensor, heads: Sequence[int], rows: RowSet, layout: Layout) -> Tensor:
        """From these heads' q, k and v [3 * head, row, width], compute their z [head, selected, d_head]."""

    def z(self, stream: Tensor, step: Step, wired: bool = False) -> Tensor:
        qkv = step.edited(Hook.QKV, stream, lambda: self.project_all(stream))
        table = step.on_every_row(qkv, lambda others: others.qkv)
        return self.attend(table, range(self.n_heads), step.rows, step.layout)

    def z_of_readers(
        self, inputs: Tensor, read: RowSet, readers: Sequence[Reader], heads: Sequence[int], step: Step
    ) -> Tensor:
        assert step.others
        layout, device = step.layout, inputs.device
        entries = indices([part * len(heads) + heads.index(head) for head, part in readers], device)
        qkv = step.others.qkv.unflatten(0, (len(HEAD_PARTS), -1))[:, indices(heads, device)].flatten(0, 1)
        if inputs.numel():
            qkv[entries[:, None], read.numbers] = self.project_each(inputs, readers)
        return self.attend(qkv, heads, step.rows, layout)

    def after_readers(self, run: "Activations") -> Tensor:
        return run.qkv

    def reader_gradients(self, run: "Activations", gradient: Tensor, layout: Layout) -> Tensor:
        live = slice(layout.n_live)
        readers = [Reader(head, part) for head in range(self.n_heads) for part in HEAD_PARTS]
        by_head = gradient[:, live].unflatten(0, (len(HEAD_PARTS), -1)).transpose(0, 1).flatten(0, 1)
        return self.input_gradients(run.attention_in[live], by_head, readers)

    def input_gradients(self, stream: Tensor, gradients: Tensor, readers: Sequence[Reader]) -> Tensor:
        """Carry each reader's gradient [reader, row, width] back to its input [reader, row, d_model].

        In a run they all read one stream, so autograd adds them up. Here each reads a copy of its own.
        """
        with torch.enable_grad():
            copies = stream.detach().expand(len(readers), -1, -1).requires_grad_()
            return torch.autograd.grad(self.project_each(copies, readers), copies, gradients)[0]

    def constant_z(self, like: Tensor) -> Tensor:
        """Attention weights sum to 1, so that part is v on a stream of zeros."""
        readers = [Reader(head, VALUE) for head in range(self.n_heads)]
        return self.project_each(like.new_zeros(len(readers), 1, len(like)), readers)[:, 0, : self.d_head]


class Mlp(ABC):
    """All that a layer computes at each token by itself."""

    norm: Norm
    post_norm: Norm | None
    multiplier = 1.0  # of all that it adds to the stream

    @property
    def units(self) -> MlpUnits:
        return MlpUnits()

    @property
    def raw_is_output(self) -> bool:
        return self.post_norm is None and self.multiplier == 1

    @abstractmethod
    def matrices(self) -> list[Tensor]: ...

    @abstractmethod
    def raw(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to the value that its units add up to."""

    def after(self, raw: Tensor) -> Tensor:
        out = raw if self.post_norm is None else normalize(raw, self.post_norm)
        return out if self.multiplier == 1 else out * self.multiplier

    def output(self, stream: Tensor) -> Tensor:
        """Map [row, d_model] to [row, d_model]: what it adds to the stream."""
        return self.after(self.raw(stream))


class DenseMlp(Mlp):
    down: Linear

    @property
    def units(self) -> MlpUnits:
        return MlpUnits(n_neurons=self.down.weight.shape[1])

    @abstractmethod
    def neurons(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Map [row, d_model] to [row, neuron]: what the last matrix reads, or these neurons of that."""

    @property
    def computes_neurons_apart(self) -> bool:
        """Say whether some neurons cost less than all."""
        return False

    def raw(self, stream: Tensor) -> Tensor:
        return linear(self.neurons(stream), self.down).to(stream.dtype)


class Routing(NamedTuple):
    chosen: Tensor  # [row, k]: the experts that each token is sent to
    weights: Tensor  # [row, k]


class Mixture(Mlp):
    """A mixture of experts. Its `raw` is [row, 2 * d_model]: the routed experts' sum, and the shared one's.

    They stay apart, since some models put each through a norm or a matrix of its own before adding them.
    """

    @property
    def raw_is_output(self) -> bool:
        return False

    @abstractmethod
    def routing(self, stream: Tensor) -> Routing: ...

    @abstractmethod
    def experts(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        """Return [row, expert, d_model]: every expert's output times its weight, or these experts'."""


@dataclass(frozen=True)
class Activations:
    """One layer's values in one run."""

    attention: Heads
    known_qkv: Tensor | None  # if the run computed it
    attention_in: Tensor  # [row, d_model]
    raw_z: Tensor  # [head, row, d_head]
    z: Tensor  # raw_z over the divisor of a norm after attention: a head's output is linear in this
    mlp_in: Tensor  # [row, d_model]
    mlp_out: Tensor  # [row, d_model]
    out: Tensor  # [row, d_model]: the stream after the layer

    @cached_property
    def qkv(self) -> Tensor:
        """Return every head's q, k and v [3 * head, row, width]."""
        assert isinstance(self.attention, Attention)
        return self.attention.project_all(self.attention_in) if self.known_qkv is None else self.known_qkv

    def at(self, rows: Tensor) -> "Activations":
        qkv, raw_z = None if self.known_qkv is None else self.known_qkv[:, rows], self.raw_z[:, rows]
        z = raw_z if self.z is self.raw_z else self.z[:, rows]
        streams = (x[rows] for x in (self.mlp_in, self.mlp_out, self.out))
        return Activations(self.attention, qkv, self.attention_in[rows], raw_z, z, *streams)
