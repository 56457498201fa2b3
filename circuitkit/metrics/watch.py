"""Seeing which files a user's metric reads: helper modules anywhere, and data that it opens or names."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from circuitkit.memo import cache_folder, file_hash
from circuitkit.metrics.sources import MetricSource, imported_by

Note = Callable[[str, str], None]  # takes a file's path from the metric's folder, and its hash
_opened: ContextVar[set[str] | None] = ContextVar("opened", default=None)
_helpers: set[str] = set()  # modules that a metric has imported in this process


class Watch:
    def __init__(self, source: MetricSource) -> None:
        self.files: dict[str, str] = {}
        self._source = source

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        before, watching = set(sys.modules), _opened.set(opened := set[str]())
        try:
            yield
        finally:
            _opened.reset(watching)
        new = {name: path for name in sys.modules.keys() - before if (path := _file_of(name))}
        _helpers.update(new)
        hashed = {new[name] for name in self._source.modules if name in new}  # in the key already
        starts = (self._source.root, ".")
        opened.update(str(Path(start, name)) for name in self._source.data_files for start in starts)
        for path in {*(Path(name).resolve() for name in opened), *new.values()} - hashed:
            name = os.path.relpath(path, self._source.root)
            if name not in self.files and _is_users(path) and path.suffix != ".pyc" and path.is_file():
                self.files[name] = file_hash(path)


def forget_modules(names: Iterable[str]) -> None:
    """Unload the user's own among these and what they import, so that they are read, and seen, again."""
    waiting = [*names, *_helpers]
    while waiting:
        if (name := waiting.pop()) != "__main__" and (path := _file_of(name)) and path.is_file():
            waiting += imported_by(path, sys.modules.pop(name).__package__ or "")


def _file_of(module: str) -> Path | None:
    """Return a module's file, if it is a Python file of the user's."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if module.partition(".")[0] == "circuitkit" or not (isinstance(file, str) and file.endswith(".py")):
        return None
    return path if _is_users(path := Path(file).resolve()) and path.is_file() else None


def _is_users(path: Path) -> bool:
    return not any(map(path.is_relative_to, _others()))


@cache
def _others() -> list[Path]:
    """Return the folders of installed packages, and of what is not a file's content."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    ours = [cache_folder(), Path(__file__).parents[1]]
    return [Path(str(folder)).resolve() for folder in (*folders, *ours, "/proc", "/sys", "/dev", "/etc")]


@cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                opened.add(os.fsdecode(path))

    sys.addaudithook(hook)
