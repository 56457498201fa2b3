"""Qwen 2: Llama with biases on q, k and v, and a window on some layers. Llama's reader takes both."""

from circuitkit.models.families.llama import read

__all__ = ["read"]
