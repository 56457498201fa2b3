"""The one model that a process keeps loaded. It has a module of its own, which Dask never pickles."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from circuitkit.engine.network import Network
from circuitkit.engine.warm import evict
from circuitkit.models.bridging import load_bridged
from circuitkit.models.dictionary_files import forget_opened
from circuitkit.models.load import load, resolve_device
from circuitkit.models.locate import Located

_lock = threading.Lock()
_loaded: dict[tuple[str, str, str, torch.device], Network] = {}
_lent: dict[str, Network] = {}


@contextmanager
def lent(identity: str, network: Network) -> Iterator[None]:
    """A caller's own model stands in for a loaded one, for as long as a run lasts."""
    _lent[identity] = network
    try:
        yield
    finally:
        _lent.pop(identity, None)


def is_resident(model: Located, dtype: str, backend: str, device: str | None) -> bool:
    return model.identity in _lent or (model.identity, dtype, backend, resolve_device(device)) in _loaded


def resident(model: Located, dtype: str, backend: str, device: str | None) -> Network:
    if model.identity in _lent:
        return _lent[model.identity]
    key = (model.identity, dtype, backend, place := resolve_device(device))
    with _lock:
        if key not in _loaded:
            evict()  # warm batches hold on to their model
            if _loaded:
                forget_opened()  # the last model's dictionaries
                was_bridged = "general" in _loaded.popitem()[0]
                if was_bridged:  # its modules refer to each other
                    gc.collect()
            _loaded[key] = (load if backend == "fast" else load_bridged)(model, dtype, place)
        return _loaded[key]
