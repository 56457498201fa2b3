"""What a store asks of the place that holds its bytes."""

from pathlib import Path
from typing import NamedTuple, Protocol


class FileEntry(NamedTuple):
    size: int
    modified: float
    stamp: str  # changes whenever the content does


class Place(Protocol):
    """Names are relative, such as `runs/x.json`. A file that is not there raises FileNotFoundError.

    A write is whole or absent, and is seen by every listing that starts after it. Nothing is locked.
    """

    n_at_once: int  # how many files are worth fetching side by side

    def list(self, folder: str) -> dict[str, FileEntry]: ...
    def entry(self, name: str) -> FileEntry: ...
    def local(self, name: str, entry: FileEntry) -> Path: ...
    def write(self, name: str, content: bytes | bytearray) -> None: ...
    def delete(self, name: str) -> None: ...
    def check_writable(self) -> None: ...
