"""A store's folder: where each kind of file lives, its format version, and which files are whole."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow
from pyarrow import parquet
from safetensors import SafetensorError, safe_open

from circuitkit.errors import InputError
from circuitkit.files import write_text

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT = 1
# Subfolder -> the suffix of its files. Each file is written whole, under a name that no other content has.
KINDS = {
    "results": ".parquet",
    "baselines": ".parquet",
    "prompts": ".parquet",
    "manifests": ".parquet",
    "runs": ".json",
    "graphs": ".json",
    "cache/means": ".safetensors",
}
# Suffix -> a quick read that fails on a truncated or empty file.
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".parquet": parquet.read_metadata,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".safetensors": lambda path: safe_open(path, "numpy"),
}
_DAMAGE = (pyarrow.ArrowInvalid, SafetensorError, ValueError, KeyError, TypeError, OSError)


@dataclass(frozen=True)
class Folder:
    root: Path

    def path(self, kind: str, name: str) -> Path:
        return self.root / kind / f"{name}{KINDS[kind]}"

    def files(self, kind: str) -> list[Path]:
        return sorted((self.root / kind).glob(f"[!.]*{KINDS[kind]}"))

    def exists(self) -> bool:
        """Whether there is a store here. One that this version cannot read is an error."""
        marker = self.root / "store.json"
        if not marker.exists():
            return False
        try:
            version = int(json.loads(marker.read_bytes())["format"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f'{marker} is damaged. Restore it; format 1 is {{"format": 1}}.') from None
        if version > FORMAT:
            raise InputError(
                f"{self.root} has store format {version}, and this circuitkit reads up to {FORMAT}. Upgrade "
                "circuitkit, or use another store."
            )
        return True

    def check_writable(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.root} cannot be a store: {nearest} is no folder that you can write to.")
        if not self.exists() and any(map(self.files, KINDS)):
            raise InputError(
                f"{self.root} has no store.json, but has files where a store keeps its own. Choose another "
                "folder with `--store`."
            )

    def create(self) -> None:
        if not self.exists():
            write_text(self.root / "store.json", json.dumps({"format": FORMAT}) + "\n")

    def has(self, kind: str, name: str) -> bool:
        return self.open(self.path(kind, name)) is not None

    def open(self, path: Path, opener: Callable[[Path], T] | None = None) -> T | None:
        """None if the file is gone or damaged. Damage is named in a warning."""
        try:
            return (opener or _OPENERS[path.suffix])(path)
        except FileNotFoundError:
            return None
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno:  # the system's fault, not the file's
                raise
            self._damaged(path)
            return None

    def _damaged(self, path: Path) -> None:
        log.warning("%s is damaged and is left out. Running its study again replaces it.", path)


class RepairingFolder(Folder):
    """The folder as a run sees it: damaged files are moved aside, so that what they held is redone."""

    def _damaged(self, path: Path) -> None:
        aside = self.root / "damaged" / f"{path.parent.name}-{path.name}"
        aside.parent.mkdir(exist_ok=True)
        try:
            path.replace(aside)
        except FileNotFoundError:
            return  # another run moved it
        log.warning("%s is damaged. It is moved to %s; what it held is computed again.", path, aside.parent)
