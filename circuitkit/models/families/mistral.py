"""Mistral: Llama with one sliding window for all layers."""

from dataclasses import replace
from typing import Any

from circuitkit.engine.weights import Block, Weights
from circuitkit.models.families import llama


def read(model: Any) -> Weights:
    def adjust(block: Block, layer: Any) -> Block:
        return replace(block, attention=replace(block.attention, window=model.config.sliding_window))

    return llama.read(model, adjust)
