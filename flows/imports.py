"""Importing large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_collector() -> Iterator[None]:
    """Imports make a million objects that never die, and a third of their time would go to scanning them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
