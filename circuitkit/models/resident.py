"""The one model that a process keeps loaded. It has a module of its own, which Dask never pickles."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from circuitkit.engine.network import Network
from circuitkit.engine.warm import evict
from circuitkit.models.bridging import load_bridged
from circuitkit.models.dictionary_files import forget_opened
from circuitkit.models.load import load, resolve_device
from circuitkit.models.placement import Loading

_Key = tuple[object, ...]
_lock = threading.Lock()
_loaded: dict[_Key, Network] = {}
_lent: dict[str, Network] = {}


@contextmanager
def lent(identity: str, network: Network) -> Iterator[None]:
    """A caller's own model stands in for a loaded one, for as long as a run lasts."""
    _lent[identity] = network
    try:
        yield
    finally:
        _lent.pop(identity, None)


def is_resident(model: Loading, device: str | None) -> bool:
    return model.located.identity in _lent or _key(model, device) in _loaded


def _key(model: Loading, device: str | None) -> _Key:
    return (model.located.identity, *model[1:], resolve_device(device))


def resident(model: Loading, device: str | None) -> Network:
    if model.located.identity in _lent:
        return _lent[model.located.identity]
    key = _key(model, device)
    with _lock:
        if key not in _loaded:
            evict()  # warm batches hold on to their model
            if _loaded:
                forget_opened()  # the last model's dictionaries
                was_bridged = "general" in _loaded.popitem()[0]
                if was_bridged:  # its modules refer to each other
                    gc.collect()
            arguments = model.located, model.dtype, resolve_device(device)
            is_fast = model.backend == "fast"
            _loaded[key] = load(*arguments) if is_fast else load_bridged(*arguments, model.placement(device))
        return _loaded[key]
