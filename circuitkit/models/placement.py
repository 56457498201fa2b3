"""Where each layer's weights rest, for a model that is spread over GPUs, main memory and disk.

One device computes. It keeps the embeddings, the layers that fit, and room for one layer that is fetched.
"""

import shutil
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from circuitkit.errors import InputError, at
from circuitkit.files import MB
from circuitkit.machine import memory_limit
from circuitkit.memo import cache_folder
from circuitkit.models.card import Card, describe
from circuitkit.models.locate import Located

CPU, DISK = "cpu", "disk"
MAIN = "main"  # in a limit, whichever device computes
FOR_WEIGHTS = 0.7  # of a memory that is given no limit. The rest is for activations.
Limits = tuple[tuple[str, int], ...]  # bytes of weights by place, such as cuda:0. Empty if none is given.


class Loading(NamedTuple):
    """All that decides how a process loads a model, besides its device."""

    located: Located
    dtype: str
    backend: str  # fast or general
    limits: Limits | None = None  # None if it is to be on one device

    def placement(self, device: str | None) -> "Placement | None":
        if self.limits is None:
            return None
        with at(f"model {self.located.source}"):
            return place(describe(self.located), self.dtype, self.limits, device)


class Placement(NamedTuple):
    main: str  # the device that computes
    layers: list[str]  # each one's place
    n_bytes: dict[str, int]  # by place

    def __str__(self) -> str:
        runs = [
            (place, [n for n, _ in some]) for place, some in groupby(enumerate(self.layers), lambda x: x[1])
        ]
        spans = (
            f"layer{f's {numbers[0]} to' * (len(numbers) > 1)} {numbers[-1]} on {place}"
            for place, numbers in runs
        )
        sizes = (f"{size // MB:,} MB on {place}" for place, size in self.n_bytes.items())
        return f"{', '.join(spans)}. With the embeddings, that is {', '.join(sizes)}"


def offload_folder() -> Path:
    """Return where weights that transformers has to convert are written, while they rest on disk."""
    folder = cache_folder() / "offload"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def gpu_memories() -> dict[str, int]:
    import torch

    gpus = range(torch.cuda.device_count())
    return {f"cuda:{number}": torch.cuda.get_device_properties(number).total_memory for number in gpus}


def place(card: Card, dtype: str, limits: Limits, device: str | None) -> Placement:
    """Fill the device that computes, then the other GPUs, main memory and the disk, with whole layers."""
    from circuitkit.models.load import resolve_device

    chosen = resolve_device(device)
    main = f"cuda:{chosen.index or 0}" if chosen.type == "cuda" else chosen.type
    room = _room(dict(limits), main)
    size = 4 if dtype == "float32" else 2
    layers, fixed = [size * n for n in card.layer_parameters], size * card.sizes["outside_layers"]
    used = Counter({main: fixed + max(layers) * (fixed + sum(layers) > room[main])})
    if used[main] > room[main]:
        raise InputError(
            f"its embeddings and one layer take {used[main] // MB:,} MB, and must be on {main}, which may "
            f"have {room[main] // MB:,} MB of weights. Raise `max_memory`, or use `dtype: bfloat16`."
        )
    places, order = [], list(room)
    for n_bytes in layers:
        while order and used[order[0]] + n_bytes > room[order[0]]:
            order.pop(0)
        if not order:
            allowed = ", ".join(f"{limit // MB:,} MB on {name}" for name, limit in room.items())
            raise InputError(
                f"its weights take {(fixed + sum(layers)) // MB:,} MB, and do not fit in {allowed}. Raise "
                "`max_memory`, or free some of the disk."
            )
        places.append(order[0])
        used[order[0]] += n_bytes
    return Placement(main, places, dict(used))


def _room(limits: Mapping[str, int], main: str) -> dict[str, int]:
    """Return the bytes that each place may have, in the order in which they are filled."""
    have = (gpu_memories() if main.startswith("cuda") else {}) | {CPU: memory_limit()}
    usual = {name: int(FOR_WEIGHTS * total) for name, total in have.items()}
    have[DISK] = shutil.disk_usage(offload_folder()).free
    given = usual | {main: limits[MAIN]} if MAIN in limits else dict(limits or usual)
    if main not in given:
        raise InputError(
            f"{main} computes, and `max_memory` gives it no weights. Add it, or use another `--device`."
        )
    for name, limit in given.items():
        if name not in have:
            raise InputError(
                f"`max_memory` names {name}, and this run has only {', '.join(have)}. Remove it."
            )
        if limit > have[name]:
            raise InputError(
                f"`max_memory` gives {name} {limit // MB:,} MB, and it has {have[name] // MB:,} MB. Lower it."
            )
    given = {DISK: have[DISK]} | given
    return {name: given[name] for name in dict.fromkeys([main, *have]) if name in given}
