"""A model that runs itself: the general back end's `Network`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from circuitkit.backends.general.components import (
    LARGE,
    BridgedLayer,
    Call,
    ModelContext,
    linear_of,
    measured_norm,
)
from circuitkit.backends.general.hooks import Change, given, hooked, value_at
from circuitkit.backends.general.relevance import relevance_rules
from circuitkit.engine.edits import Hook, Step
from circuitkit.engine.layout import Layout
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network


class Bridged(Network):
    layers: list[BridgedLayer]

    @torch.no_grad()
    def __init__(self, bridge: Any, holds_divisors: bool = False) -> None:
        self.bridge, self.parallel = bridge, bool(bridge.cfg.parallel_attn_mlp)
        table = bridge.embed.original_component.weight
        like = table.new_zeros(table.shape[1], dtype=torch.promote_types(table.dtype, torch.float32))
        is_half = any(x.dtype != like.dtype for x in bridge.original_model.parameters())
        self._context = ModelContext(like, is_half, lru_cache(8)(self._calls), holds_divisors)
        self.final_norm, self.unembedding = (
            measured_norm(bridge.ln_final, self._context),
            linear_of(bridge.unembed, like),
        )
        self.layers = [BridgedLayer(block, bridge.cfg.n_heads, self._context) for block in bridge.blocks]
        if (
            len(
                {
                    (x.attention.w_out.shape, x.mlp.down.weight.shape, not x.attention.post_norm)
                    for x in self.layers
                }
            )
            > 1
        ):
            raise ValueError("its layers differ in their heads or their neurons")
        self._embedding_scale = float((self._first_stream(1, LARGE) - self._first_stream(1, 0))[0, 0] / LARGE)
        small = [
            (bridge.unembed.hook_out, lambda out: torch.full_like(out, 1 / LARGE))
        ]  # so no soft cap shows
        self.logit_multiplier = float(self._head(like[None], small)[0, 0] * LARGE)

    def _tokens(self, length: int) -> Tensor:
        return torch.zeros(1, length, dtype=torch.long, device=self._context.like.device)

    def _calls(self, length: int) -> dict[Any, Call]:
        """Run one prompt, to see what the model gives its layers.

        Padding is on the right, and needs no mask.
        """
        calls = {}

        def note(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            calls[module] = Call(
                arguments[1:], {key: x for key, x in named.items() if key != "hidden_states"}
            )

        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            for module in (module for block in self.bridge.blocks for module in (block, block.attn)):
                stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            self._run_to(self.bridge.ln_final.hook_in, length, [])
        return calls

    def _run_to(self, point: Any, length: int, changes: list[Change]) -> Tensor:
        def call() -> object:
            return self.bridge.original_model(self._tokens(length), use_cache=False)

        return value_at(point, call, changes, self._context.is_half)

    def _first_stream(self, length: int, embedded: float) -> Tensor:
        """Return [position, d_model]: what the first layer reads if the token embedding gives this
        constant.
        """
        constant = (self.bridge.embed, lambda out: torch.full_like(out, embedded))
        return self._run_to(self.bridge.blocks[0].hook_in, length, [constant])[0]

    def embed(self, tokens: Tensor) -> Tensor:
        with hooked([], self._context.is_half):
            return self.bridge.embed(tokens[None])[0].detach().to(self.dtype) * self._embedding_scale

    def with_positions(self, embedded: Tensor, layout: Layout) -> Tensor:
        return embedded + self._first_stream(layout.grid.shape[1], 0).detach()[layout.position]

    @exact_matmuls()
    def logits(self, stream: Tensor) -> Tensor:
        return self._head(stream.reshape(-1, self.d_model), []).view(*stream.shape[:-1], -1)

    def _head(self, stream: Tensor, changes: list[Change]) -> Tensor:
        """Map [row, d_model] to [row, vocab].

        The model runs with no layers, and so applies any scale or cap itself.
        """
        blocks, layers = self.bridge.blocks, self.bridge.blocks._modules
        try:
            blocks._modules = {}
            with hooked(
                [(self.bridge.ln_final.hook_in, given(stream[None])), *changes],
                self._context.is_half,
                first=True,
            ):
                return self.bridge.original_model(self._tokens(1), use_cache=False).logits.reshape(
                    len(stream), -1
                )
        finally:
            blocks._modules = layers

    def run_layer(self, number: int, stream: Tensor, step: Step) -> Tensor:
        """The model's own layer runs on the selected rows as one sequence.

        Only its attention sees whole prompts.
        """
        layer, layout = self.layers[number], step.layout
        attention, mlp = layer.attention, layer.mlp
        z, mlp_in = stream, stream

        def as_prompts(normed: Tensor) -> Tensor:
            return step.on_every_row(normed[0], lambda others: attention.normed(others.attention_in))[
                layout.grid
            ]

        def at_z(grid: Tensor) -> Tensor:
            nonlocal z
            by_head = layout.of_grid(grid, step.rows).unflatten(1, attention.w_out.shape[:2]).transpose(0, 1)
            z = step.edited(Hook.Z, stream, lambda: by_head)
            return z.transpose(0, 1).flatten(1)[None]

        def at_attention_out(out: Tensor) -> Tensor:
            nonlocal mlp_in
            own = attention.output(z, step) if attention.post_norm else out[0] * attention.multiplier
            added = step.edited(Hook.ATTENTION_OUT, stream, lambda: own)
            mlp_in = stream if self.parallel else stream + added
            return (added / attention.multiplier)[None]

        def at_mlp(hook: Hook, multiplier: float, out: Tensor) -> Tensor:
            return (step.edited(hook, mlp_in, lambda: out.view_as(stream) * multiplier) / multiplier).reshape(
                out.shape
            )

        changes: list[Change] = [
            (attention.module.hook_in, as_prompts),
            (attention.module.o.hook_in, at_z),
            (attention.end, at_attention_out),
            (mlp.module.hook_out, partial(at_mlp, Hook.MLP_RAW, 1)),
            (mlp.end, partial(at_mlp, Hook.MLP_OUT, mlp.multiplier)),
        ]
        call = self._context.call(layer.block, stream[None], layout.grid.shape[1])
        return value_at(layer.block.hook_out, call, changes, self._context.is_half)[0]

    @contextmanager
    def by_relevance(self) -> Iterator["Bridged"]:
        held = Bridged(self.bridge, holds_divisors=True)
        with hooked(list(relevance_rules(self.bridge, held._context))):
            yield held

    @cached_property
    def n_bytes(self) -> int:
        return sum({x.data_ptr(): x.nbytes for x in self.bridge.original_model.parameters()}.values())
