"""A circuit's directions: the rows of one array, each of which can be named at any site of its width."""

import hashlib
import io
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from circuitkit.errors import InputError, at, shown
from circuitkit.files import MB, digest, read_bytes, write_bytes

SUFFIXES, KEY = (".npy", ".safetensors"), "directions"
MAX_BYTES, MOST_ROWS = 256 * MB, 4096


@dataclass(frozen=True, eq=False, repr=False)
class Directions:
    rows: NDArray[numpy.float32]  # [k, width]
    # For the audit, a direction may stand for its part that the model reads, or for all of its site.
    standing_for: Literal["itself", "read part", "whole site"] = "itself"

    @classmethod
    def of(cls, given: Any, folder: Path = Path()) -> "Directions":
        """Take an array, nested lists, or the path of a file, which starts at `folder`."""
        if isinstance(given, Directions):
            return given
        if not isinstance(given, str | os.PathLike):
            return cls(_checked(given))
        path = folder / Path(given).expanduser()
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"`directions` is {shown(str(given))}. Name a .npy or a .safetensors file.")
        content = read_bytes(path, MAX_BYTES)
        with at(path):
            return cls(_checked(_parsed(content, path.suffix.lower())))

    @cached_property
    def identity(self) -> str:
        return digest(self.rows.shape, hashlib.sha256(self.rows.tobytes()).hexdigest(), self.standing_for)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Directions) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"Directions({len(self.rows)} of width {self.rows.shape[1]})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return numpy.array(self.rows, dtype)

    def at_random(self, seed: int) -> "Directions":
        """Return as many directions of the same lengths, each drawn evenly from all that there are."""
        drawn = numpy.random.default_rng(seed).standard_normal(self.rows.shape)
        lengths = [numpy.linalg.norm(rows, axis=1, keepdims=True) for rows in (self.rows, drawn)]
        return replace(self, rows=(drawn * lengths[0] / lengths[1]).astype(numpy.float32))

    def save(self, path: Path) -> None:
        from safetensors.numpy import save

        if path.suffix.lower() == ".npy":
            numpy.save(file := io.BytesIO(), self.rows)
            write_bytes(path, file.getvalue())
        else:
            write_bytes(path, save({KEY: self.rows}))


def _parsed(content: bytes, suffix: str) -> Any:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        arrays = {KEY: numpy.load(io.BytesIO(content))} if suffix == ".npy" else load(content)
    except (SafetensorError, ValueError, KeyError, TypeError, EOFError, MemoryError):
        raise InputError("this is no plain array that NumPy can read. Save one array of float32.") from None
    if KEY not in arrays:
        raise InputError(f"it has no array `{KEY}`, only {shown(sorted(arrays))}. Save yours under that key.")
    return arrays[KEY]


def _checked(given: Any) -> NDArray[numpy.float32]:
    given = given.detach().float().cpu() if hasattr(given, "detach") else given
    try:
        rows = numpy.atleast_2d(numpy.asarray(given).astype(numpy.float32, order="C", casting="same_kind"))
    except (TypeError, ValueError):
        raise InputError("`directions` is no array of numbers. Give one of shape [k, width].") from None
    if rows.ndim != 2 or not rows.size or len(rows) > MOST_ROWS:
        raise InputError(
            f"the directions have the shape {list(rows.shape)}. Give [width], or [k, width] with k up to "
            f"{MOST_ROWS:,}."
        )
    for number, row in enumerate(rows):
        if not (numpy.isfinite(row).all() and row.any()):
            raise InputError(f"direction {number} is all zeros, or is not finite. Correct it.")
    return rows
