"""Circuits: their names, files, pruning and the circuits derived from them. Nothing here imports torch."""
