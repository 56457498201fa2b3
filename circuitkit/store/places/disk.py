"""A store in a folder."""

import os
from contextlib import suppress
from pathlib import Path

from circuitkit.errors import InputError
from circuitkit.files import write_bytes
from circuitkit.store.places.place import FileEntry


class Disk:
    n_at_once = 1

    def __init__(self, root: Path) -> None:
        self.root = root

    def list(self, folder: str) -> dict[str, FileEntry]:
        found = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.root / folder) as files:
            for file in files:
                try:
                    if file.is_file():
                        found[file.name] = _entry_of(file.stat())
                except FileNotFoundError:  # deleted since the listing
                    continue
        return found

    def entry(self, name: str) -> FileEntry:
        try:
            return _entry_of((self.root / name).stat())
        except NotADirectoryError:
            raise FileNotFoundError(name) from None

    def local(self, name: str, entry: FileEntry) -> Path:
        return self.root / name

    def write(self, name: str, content: bytes | bytearray) -> None:
        write_bytes(self.root / name, content)

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def check_writable(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.root} cannot be a store: {nearest} is no folder that you can write to.")


def _entry_of(stat: os.stat_result) -> FileEntry:
    """A file that is replaced gets another inode, even within one tick of a coarse clock."""
    stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    return FileEntry(stat.st_size, stat.st_mtime, stamp)
