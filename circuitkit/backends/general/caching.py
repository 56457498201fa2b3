"""Decoding with the model's own cache. Prompts are padded on the left, as for its own `generate`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from circuitkit.backends.general.blocks import Call, Stack
from circuitkit.engine.layout import Layout, RowSet


class Timeline:
    """It gives each layer the masks and positions that the model would, one layout after another.

    The model works those out from how long its cache is. So it is shown one that has the right length and
    holds nothing, and each call of a layer then gets a cache of its own in that one's place.
    """

    def __init__(self, stack: Stack, prompts: Layout) -> None:
        self._stack = stack
        self._layout: Layout | None = None
        self._names = inspect.signature(stack.modules.model.forward).parameters
        self._clock = self._new_cache()
        self._n_pads = prompts.n_positions - 1 - prompts.position[prompts.last]  # [example]

    @classmethod
    def of(cls, stack: Stack, layout: Layout) -> "Timeline":
        assert layout.past
        timeline = layout.past.shared = layout.past.shared or cls(stack, layout)
        if timeline._layout is not layout:
            timeline._go_on_to(layout)
        return timeline

    def _new_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self._stack.modules.model.config)

    def _go_on_to(self, layout: Layout) -> None:
        from transformers.cache_utils import DynamicLayer

        n_examples, n_tokens = layout.grid.shape
        positions = torch.arange(layout.n_positions, device=layout.device) - self._n_pads[:, None]
        mask, own = (positions >= 0).long(), positions[:, -n_tokens:].clamp(min=0)
        self._layout, self._first = layout, layout.n_positions - n_tokens
        self.grid = layout.grid.gather(1, own) if n_tokens > 1 else layout.grid  # [example, token]: rows
        if "cache_params" in self._names:  # a state-space model masks only the tokens that it is given
            given = {"cache_params": self._clock, "attention_mask": mask[:, -n_tokens:]}
        else:
            given = {"past_key_values": self._clock, "attention_mask": mask}
        given |= {"position_ids": own} if "position_ids" in self._names else {}
        tokens = self._stack.tokens(n_examples, n_tokens)
        self._calls = self._stack.skipping_layers(tokens, use_cache=True, **given).calls
        nothing = self._stack.precision.like.new_zeros(1, 1, n_tokens, 1)
        for layer in self._clock.layers:
            if isinstance(layer, DynamicLayer):
                layer.update(nothing, nothing)

    def call(self, layer: int) -> Call:
        assert self._layout and self._layout.past
        cache, (given, named) = self._layout.past.state(self._new_cache), self._calls[layer]
        return Call(
            tuple(cache if x is self._clock else x for x in given),
            {name: cache if x is self._clock else x for name, x in named.items()},
        )

    def of_grid(self, grid: Tensor, rows: RowSet) -> Tensor:
        """Map [example, token, width] to [selected, width]."""
        assert self._layout
        owners = self._layout.owner[rows.at]
        return grid[owners, self._layout.position[rows.at] + self._n_pads[owners] - self._first]
