"""Gemma 3 with a vision part, of which only the text part is read."""

from circuitkit.models.families.gemma3_text import read, unsupported

__all__ = ["read", "unsupported"]
