"""A model's saved tensors, read one at a time."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.models.locate import Located, model_file

PART_VALUES = 1 << 24
_LAYOUTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint:
    def __init__(self, model: Located) -> None:
        self._pickled = lru_cache(maxsize=1)(_unpickle)
        self.shapes: dict[str, list[int]] = {}
        self._files: dict[str, Path] = {}
        for path in _files(model.weights):
            with _reading(path):
                if path.suffix == ".bin":
                    shapes = {name: list(tensor.shape) for name, tensor in self._pickled(path).items()}
                else:
                    with safe_open(path, "pt") as file:
                        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)

    @property
    def is_pickled(self) -> bool:
        return any(path.suffix == ".bin" for path in self._files.values())

    @property
    def layout(self) -> str:
        """Return a hash of its files' and tensors' names. One revision may be saved in two ways."""
        return digest({name: path.name for name, path in self._files.items()})

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        """Read a tensor into memory of its own: a mapped file could be overwritten under the run."""
        with _reading(path := self._files[name]):
            if path.suffix == ".bin":
                tensor = self._pickled(path)[name].detach()
                return (tensor if rows is None else tensor[rows]).clone()
            if rows is None:
                with safe_open(path, "pt", backend="pread") as file:
                    return file.get_tensor(name)
            with safe_open(path, "pt") as file:  # which maps it, and so reads only these rows
                return file.get_slice(name)[rows].clone()

    def parts(self, name: str) -> list[slice]:
        """Runs of a tensor's rows, each small enough to hold in main memory whatever the model's size."""
        n_rows, *others = self.shapes[name]
        step = max(1, PART_VALUES // math.prod(others))
        return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]

    def read_onto(self, name: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        if len(parts := self.parts(name)) == 1:
            return self.read(name).to(device, dtype)
        whole = torch.empty(self.shapes[name], dtype=dtype, device=device)
        for rows in parts:
            whole[rows] = self.read(name, rows).to(device, dtype)
        return whole

    def saved_dtype(self, name: str) -> torch.dtype:
        return self.read(name, slice(0, 1)).dtype

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second]:
            return False
        return all(torch.equal(self.read(first, rows), self.read(second, rows)) for rows in self.parts(first))


def tensor_reader(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> Callable[[str], torch.Tensor]:
    """The layers' matrices are read in `dtype`. Embeddings, norms and biases lose no precision."""
    tables: dict[str, torch.Tensor] = {}  # tied embeddings stay one tensor

    def read(key: str) -> torch.Tensor:
        if key in tables:
            return tables[key]
        is_matrix = len(checkpoint.shapes[key]) > 1
        if is_matrix and re.search(r"\.\d+\.", key):
            return checkpoint.read_onto(key, device, dtype)
        kept = torch.float32
        if is_matrix and (saved := checkpoint.saved_dtype(key)).itemsize == dtype.itemsize:
            kept = saved  # it is widened, exactly, as it is used
        return tables.setdefault(key, checkpoint.read_onto(key, device, kept))

    return read


def _files(model: Located) -> list[Path]:
    """What is downloaded already comes first, so that nothing waits for the hub."""
    for download in (False, True):
        for layout in _LAYOUTS:
            if (path := model_file(model, layout, download)) and path.suffix != ".json":
                return [path]
            if path:
                with _reading(path):
                    names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
                shards = {name: model_file(model, name) for name in names}
                if absent := [name for name, shard in shards.items() if not shard]:
                    raise InputError(
                        f"its weights cannot be read: {layout} names {absent[0]}, which is missing. Fetch it."
                    )
                return [shard for shard in shards.values() if shard]
    raise InputError(f"its weights cannot be read: it has none of {', '.join(_LAYOUTS)}. Save or fetch them.")


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # noqa: BLE001 - the unpickler raises many kinds, and each means the same
        raise ValueError(f"{type(error).__name__}: it is cut short, or holds more than tensors") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, KeyError, AttributeError) as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise InputError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
                ) from None
        raise InputError(
            f"its weights cannot be read from {path} ({error}). Save or fetch them again."
        ) from None
