"""The one model that a process keeps loaded. It has a module of its own, which Dask never pickles."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from circuitkit.engine.warm import evict
from circuitkit.engine.weights import Weights
from circuitkit.models.dictionary_files import forget_opened
from circuitkit.models.load import load, resolve_device
from circuitkit.models.locate import Located

_lock = threading.Lock()
_loaded: dict[tuple[str, str, torch.device], Weights] = {}
_lent: dict[str, Weights] = {}


@contextmanager
def lent(identity: str, weights: Weights) -> Iterator[None]:
    """A caller's own model stands in for a loaded one, for as long as a run lasts."""
    _lent[identity] = weights
    try:
        yield
    finally:
        _lent.pop(identity, None)


def is_resident(model: Located, dtype: str, device: str | None) -> bool:
    return model.identity in _lent or (model.identity, dtype, resolve_device(device)) in _loaded


def resident(model: Located, dtype: str, device: str | None) -> Weights:
    if model.identity in _lent:
        return _lent[model.identity]
    key = (model.identity, dtype, resolve_device(device))
    with _lock:
        if key not in _loaded:
            if _loaded:
                forget_opened()  # the last model's dictionaries
            _loaded.clear()
            evict()  # warm batches hold on to their model
            _loaded[key] = load(model, dtype, key[2])
        return _loaded[key]
