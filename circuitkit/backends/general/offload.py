"""Layers whose weights rest on another device, in main memory or on disk. One at a time is fetched to run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from circuitkit.backends.general.hooks import own_precision
from circuitkit.backends.general.remaking import remakeable


class RestingWeight(NamedTuple):
    module: Any
    name: str  # among that module's parameters
    read: Callable[[], Tensor]


class Offload:
    def __init__(self, layers: Mapping[int, Sequence[RestingWeight]], device: torch.device) -> None:
        self._layers, self._device = layers, device
        self._fetched: int | None = None
        self.n_fetches = 0
        for weights in layers.values():
            _release(weights)

    def __bool__(self) -> bool:
        return bool(self._layers)

    def fetch(self, layer: int) -> None:
        """Have this layer's weights on the device that computes, in place of the last one's."""
        if layer == self._fetched or layer not in self._layers:
            return
        with torch.inference_mode(False), own_precision():
            if self._fetched is not None:
                _release(self._layers[self._fetched])
            self._fetched = None  # in case reading fails
            for weight in self._layers[layer]:
                fetched = weight.read().detach().to(self._device, copy=True)
                weight.module._parameters[weight.name] = remakeable(
                    fetched, partial(self._again, layer, weight)
                )
        self._fetched = layer
        self.n_fetches += 1

    def _again(self, layer: int, weight: RestingWeight) -> Tensor:
        self.fetch(layer)
        return weight.module._parameters[weight.name]


def _release(weights: Sequence[RestingWeight]) -> None:
    for module, name, _ in weights:
        module._parameters[name] = torch.empty_like(module._parameters[name], device="meta")
