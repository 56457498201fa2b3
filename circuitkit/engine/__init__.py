"""The engine: runs circuits on plain tensors. It needs no package but torch."""

# Raise this whenever a change alters any value: it is part of every key.
ENGINE_VERSION = 1
