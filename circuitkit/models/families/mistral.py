"""Mistral: Llama with one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from circuitkit.backends.fast.weights import FastLayer, Weights
from circuitkit.models.families import llama


def read(model: Any) -> Weights:
    def adjust(layer: FastLayer, module: Any) -> FastLayer:
        return replace(layer, attention=replace(layer.attention, window=model.config.sliding_window))

    return llama.read(model, adjust)
