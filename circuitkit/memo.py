"""Facts that are slow to work out, kept in the user's cache folder so that planning needs no torch."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from circuitkit import __version__
from circuitkit.files import MB, digest, write_text

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("CIRCUITKIT_CACHE") or user_cache_path("circuitkit"))


def remembered(key: object, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, a JSON value, worked out once for each key."""
    path = cache_folder() / f"{digest(__version__, key)}.json"
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        value = compute()
    try:
        write_text(path, json.dumps(value))
    except OSError as error:
        log.warning(
            "Cannot write to %s (%s), so runs start slowly. Set CIRCUITKIT_CACHE.", path.parent, error
        )
    return value


def file_stamp(path: Path) -> object:
    """Return what changes when a file does, without reading a large one."""
    stat = path.stat()
    return file_hash(path) if stat.st_size < MB else _version(path, stat)


def _version(path: Path, stat: os.stat_result) -> list[object]:
    return [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file, which is read again only when it has changed."""

    def content() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        stat = path.stat()
    except FileNotFoundError:
        return "missing"
    if stat.st_size < MB:
        return content()
    return str(remembered(["file", *_version(path, stat)], content))
