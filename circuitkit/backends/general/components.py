"""The table of a model's components: each one's module, what it reads, and where its output is.

The bridge gives every architecture the same names for these modules. What it does not say, such as a
multiplier or the kind of a norm, is measured on the module itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circuitkit.backends.general.hooks import Change, given, hooked, one_token, value_at
from circuitkit.circuits.shape import HEAD_PARTS, QUERY
from circuitkit.engine import network
from circuitkit.engine.layout import Layout, RowSet, indices
from circuitkit.engine.matmuls import Linear
from circuitkit.engine.norms import Norm, normalize

LARGE = 1024.0  # an input beside which a norm's epsilon is nothing


class Call(NamedTuple):
    """The arguments that the model gives a module beside the stream, such as its mask and rotary tables."""

    given: tuple[Any, ...]
    named: dict[str, Any]


class ModelContext(NamedTuple):
    """What all of a model's components share."""

    like: Tensor  # [d_model], with the stream's dtype and device
    is_half: bool  # whether the weights are narrower than that
    calls: Callable[[int], dict[Any, Call]]  # by module, for prompts of this length
    holds_divisors: bool = False

    def call(self, module: Any, stream: Tensor, length: int) -> Callable[[], Any]:
        """Look up a module's arguments now, and call it later, under hooks."""
        call = self.calls(length)[module]
        return lambda: module(stream, *call.given, **call.named)


def child(module: Any, name: str) -> Any:
    """Return a part of a bridge's module, or None if this architecture has none."""
    return module._modules.get(name)


def linear_of(module: Any, like: Tensor) -> Linear:
    inner = module.original_component
    weight, bias = inner.weight.detach(), getattr(inner, "bias", None)
    is_transposed = type(inner).__name__ == "Conv1D"
    return Linear(
        weight.T if is_transposed else weight, None if bias is None else bias.detach().to(like.dtype)
    )


@torch.no_grad()
def measured_norm(module: Any, context: ModelContext) -> Norm:
    """Find a norm's weight and bias, and whether it centres, from what it gives for known inputs."""
    like = context.like
    if module is None:
        return Norm(torch.ones_like(like), None, 0.0, centre=False, active=False)
    inner = module.original_component
    shape = like.shape if getattr(inner, "weight", None) is None else inner.weight.shape
    signs = (1 - 2 * (torch.arange(shape[-1], device=like.device) % 2)).to(like.dtype).expand(shape)
    some = torch.linspace(-1, 2, shape[-1], dtype=like.dtype, device=like.device).expand(shape)
    with hooked([], context.is_half):
        bias, large, shifted, expected = inner(
            torch.stack([0 * signs, LARGE * signs, LARGE * (signs + 1), some])[None]
        )[0]
    eps = next((float(x) for name in ("eps", "variance_epsilon") if (x := getattr(inner, name, None))), 1e-5)
    centres = torch.allclose(large, shifted, rtol=1e-3, atol=1e-3)
    norm = Norm((large - bias) * signs, bias if bias.any() else None, eps, centres, held=True)
    if not torch.allclose(normalize(some, norm), expected, rtol=1e-3, atol=1e-3):
        raise ValueError(f"its {type(inner).__name__} is neither a layer norm nor an RMS norm")
    return replace(norm, held=context.holds_divisors)


class BridgedAttention(network.Attention):
    def __init__(self, block: Any, n_heads: int, context: ModelContext) -> None:
        self.module, self._context, self.norm_module = block.attn, context, child(block, "ln1")
        after, out = child(block, "ln1_post"), linear_of(self.module.o, context.like)
        self.end = (after or self.module).hook_out  # where its output is, before any multiplier
        self.post_norm = measured_norm(after, context) if after else None
        self.w_out, self.b_out = out.weight.T.unflatten(0, (n_heads, -1)), out.bias
        self._projections = [child(self.module, name) for name in "qkv"]
        self._matrices = [linear_of(module, context.like).weight for module in self._projections]
        n_kv, rest = divmod(len(self._matrices[1]), d_head := self.w_out.shape[1])
        if (
            len(self._matrices[0]) != n_heads * d_head
            or rest
            or self._matrices[1].shape != self._matrices[2].shape
        ):
            raise ValueError("its heads do not each have a q, a k and a v of one width")
        self._group = n_heads // n_kv  # query heads that share a key and a value
        # A norm across all heads' q or k belongs to the projection, since it reads what the other heads read.
        norms = [child(self.module, f"{name}_norm") for name in "qkv"]
        self._wide_norms = [
            norm if norm and norm.original_component.weight.shape == (len(matrix),) != (d_head,) else None
            for norm, matrix in zip(norms, self._matrices, strict=True)
        ]

    def normed(self, stream: Tensor) -> Tensor:
        """Return [..., row, d_model]: what its module is given."""
        return (
            stream
            if self.norm_module is None
            else self.norm_module(stream.reshape(1, -1, stream.shape[-1])).view(stream.shape)
        )

    def _project(self, part: int, normed: Tensor) -> Tensor:
        """Map [n, row, d_model] to [n, row, head, d_head]. Keys and values may have fewer heads."""
        out, norm = self._projections[part](normed), self._wide_norms[part]
        return (norm(out) if norm else out).unflatten(-1, (-1, self.w_out.shape[1]))

    def _own(self, head: int, part: int) -> int:
        return head if part == QUERY else head // self._group

    def projections(self, head: int) -> list[Tensor]:
        return [x.split(self.w_out.shape[1])[self._own(head, part)] for part, x in enumerate(self._matrices)]

    def project_all(self, stream: Tensor) -> Tensor:
        with hooked([], self._context.is_half):
            normed = self.normed(stream[None])
            q, k, v = (self._project(part, normed)[0].transpose(0, 1) for part in HEAD_PARTS)
        return torch.cat([q, torch.cat([k, v]).repeat_interleave(self._group, dim=0)])

    def project_each(self, inputs: Tensor, readers: Sequence[network.Reader]) -> Tensor:
        out = inputs.new_zeros(*inputs.shape[:2], self.w_out.shape[1])
        for part in {reader.part for reader in readers}:
            some = [number for number, reader in enumerate(readers) if reader.part == part]
            own, at = (
                indices([self._own(*readers[n]) for n in some], inputs.device),
                indices(some, inputs.device),
            )
            with hooked([], self._context.is_half):
                every = self._project(part, self.normed(inputs[at]))
            out = out.index_copy(0, at, every[torch.arange(len(some), device=inputs.device), :, own])
        return out

    def attend(self, qkv: Tensor, heads: Sequence[int], rows: RowSet, layout: Layout) -> Tensor:
        """Heads that share a key and a value in the model have their own here, so they take turns."""
        z = qkv.new_zeros(len(heads), len(rows), qkv.shape[2])
        for turn in {head % self._group for head in heads}:
            some = [number for number, head in enumerate(heads) if head % self._group == turn]
            own, at = [heads[number] for number in some], indices(some, qkv.device)
            grid = self._given(self.module.o.hook_in, qkv.unflatten(0, (3, -1))[:, at], own, layout)
            by_head = layout.of_grid(grid, rows).unflatten(1, self.w_out.shape[:2]).transpose(0, 1)
            z = z.index_copy(0, at, by_head[indices(own, qkv.device)])
        return z

    def pattern(self, qkv: Tensor, head: int, at: Tensor, layout: Layout) -> Tensor:
        weights = self._given(
            self.module.hook_pattern, qkv.unflatten(0, (3, -1))[:, head, None], [head], layout
        )
        return weights[:, head].gather(1, at[..., None].expand(-1, -1, weights.shape[-1]))

    def _given(self, point: Any, qkv: Tensor, heads: Sequence[int], layout: Layout) -> Tensor:
        """Run the module up to a hook point, giving it these heads' q, k and v [3, head, row, d_head]."""
        changes: list[Change] = []
        for part, (module, matrix) in enumerate(zip(self._projections, self._matrices, strict=True)):
            own = indices([self._own(head, part) for head in heads], qkv.device)
            table = qkv.new_zeros(len(matrix) // qkv.shape[3], *qkv.shape[2:]).index_copy(0, own, qkv[part])
            grid = table.transpose(0, 1).flatten(1)[layout.grid]
            changes += [
                (module.hook_in, one_token),
                ((self._wide_norms[part] or module).hook_out, given(grid)),
            ]
        unread = self._context.like.expand(*layout.grid.shape, -1)
        call = self._context.call(self.module, unread, layout.grid.shape[1])
        return value_at(point, call, changes, self._context.is_half)


class BridgedMlp(network.Mlp):
    def __init__(self, block: Any, attention: BridgedAttention, context: ModelContext) -> None:
        self.module, self._block, self._attention, self._context = block.mlp, block, attention, context
        after = child(block, "ln2_post")
        self.end = (after or self.module).hook_out  # where its output is, before any multiplier
        self.post_norm = measured_norm(after, context) if after else None
        self.norm = measured_norm(child(block, "ln2") or attention.norm_module, context)
        self.down = linear_of(self.module.out, context.like)

    def matrices(self) -> list[Tensor]:
        parts = filter(None, (child(self.module, name) for name in ("in", "out", "gate")))
        return [linear_of(part, self._context.like).weight for part in parts]

    def neurons(self, stream: Tensor, numbers: Tensor | None = None) -> Tensor:
        every = self._value_at(self.module.out.hook_in, stream)
        return every if numbers is None else every[:, numbers]

    def raw(self, stream: Tensor) -> Tensor:
        return self._value_at(self.module.hook_out, stream)

    def _value_at(self, point: Any, stream: Tensor) -> Tensor:
        """The layer runs with its attention silenced, since it alone knows its MLP's norm."""
        if not len(stream):
            return self._value_at(point, self._context.like[None])[:0]
        silenced: list[Change] = [
            (self._attention.module.hook_in, one_token),
            (self._attention.end, torch.zeros_like),
        ]
        call = self._context.call(self._block, stream[None], 1)
        return value_at(point, call, silenced, self._context.is_half).reshape(len(stream), -1)


class BridgedLayer:
    def __init__(self, block: Any, n_heads: int, context: ModelContext) -> None:
        if not (child(block, "attn") and all(child(block.attn, name) for name in "qkvo")):
            raise ValueError("it has a layer that is not attention with a q, a k and a v for each head")
        if not (child(block, "mlp") and child(block.mlp, "out")):
            raise ValueError("it has a layer with no dense MLP, as a mixture of experts has")
        self.block, self.attention = block, BridgedAttention(block, n_heads, context)
        self.mlp = BridgedMlp(block, self.attention, context)

        def added(by_attention: float, by_mlp: float) -> float:
            """Find what a stream of zeros becomes if the two components give these constants."""
            changes: list[Change] = [
                (self.attention.end, lambda out: torch.full_like(out, by_attention)),
                (self.mlp.end, lambda out: torch.full_like(out, by_mlp)),
            ]
            call = context.call(block, torch.zeros_like(context.like)[None, None], 1)
            return float(value_at(block.hook_out, call, changes, context.is_half)[0, 0, 0])

        self.attention.multiplier, self.mlp.multiplier = added(1, 0), added(0, 1)
