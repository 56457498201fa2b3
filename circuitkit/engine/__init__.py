"""The engine: runs circuits on plain tensors. It needs no package but torch."""
