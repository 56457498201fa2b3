"""One layer of circuit-tracer's transcoders. Its files are mapped, so only the rows in use take memory."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from circuitkit.errors import InputError, cause_of
from circuitkit.files import MB, write_bytes
from circuitkit.memo import cache_folder, file_hash

PIECE = 64 * MB  # of an array that is read whole


class Stored(NamedTuple):
    """Where an array is."""

    file: Path
    key: str
    is_transposed: bool = False
    first_layer: int = 0  # of a decoder that also has columns for the layers before its own

    def mapped(self) -> Tensor:
        """Return it without reading it. What is then read leaves memory when the tensor is dropped."""
        with safe_open(self.file, "pt") as arrays:
            array: Tensor = arrays.get_tensor(self.key)
        return array.T if self.is_transposed else array[:, self.first_layer :] if self.first_layer else array

    def pieces(self) -> Iterator[Tensor]:
        n_rows, n_bytes = len(self.mapped()), self.mapped().nbytes
        step = max(1, n_rows * PIECE // max(n_bytes, 1))
        return (self.mapped()[first : first + step].contiguous() for first in range(0, n_rows, step))

    def hashed(self) -> str:
        content = hashlib.sha256(f"{self.mapped().dtype} {list(self.mapped().shape)}".encode())
        for piece in self.pieces():
            content.update(piece.view(torch.uint8).numpy().data)
        return content.hexdigest()


class LayerWeights(NamedTuple):
    encoder: Stored  # [feature, d_model]
    encoder_bias: Stored
    decoder: Stored  # [feature, d_model] or, across layers, [feature, this layer and each later one, d_model]
    decoder_bias: Stored
    threshold: Stored | None
    skip: Stored | None


def weights_in(files: Sequence[Path], layer: int) -> LayerWeights:
    """Find the arrays under circuit-tracer's names, or under those of Gemma Scope."""
    keys: dict[str, Path] = {}
    for file in files:
        try:
            path = _as_safetensors(file) if file.suffix == ".npz" else file
            with safe_open(path, "pt") as arrays:
                keys |= dict.fromkeys(arrays.keys(), path)
        except (SafetensorError, BadZipFile, ValueError, EOFError) as error:
            raise InputError(f"{file} cannot be read ({cause_of(error)[:200]}). Replace it.") from None

    def optional(*names: str) -> Stored | None:
        spellings = (key for name in names for key in (name, f"{name}_{layer}"))
        return next((Stored(keys[key], key) for key in spellings if key in keys), None)

    def needed(*names: str) -> Stored:
        if not (found := optional(*names)):
            raise InputError(f"{files[0]} has no array `{names[0]}`. Use a file that circuit-tracer reads.")
        return found

    encoder, decoder = needed("W_enc", "w_enc"), needed("W_dec", "w_dec")
    has_every_layer = decoder.key == "w_dec" and decoder.mapped().ndim == 3
    return LayerWeights(
        encoder._replace(is_transposed=encoder.key == "w_enc" or files[0].suffix == ".npz"),
        needed("b_enc"),
        decoder._replace(first_layer=layer * has_every_layer),
        needed("b_dec"),
        optional("activation_function.threshold", "threshold"),
        optional("W_skip", "affine_skip_connection"),
    )


def _as_safetensors(file: Path) -> Path:
    """An .npz file cannot be read by rows, so the user's cache folder keeps a copy that can."""
    if not (copy := cache_folder() / "transcoders" / f"{file_hash(file)}.safetensors").is_file():
        with numpy.load(file) as arrays:
            write_bytes(copy, save({key: numpy.ascontiguousarray(x) for key, x in arrays.items()}))
    return copy
