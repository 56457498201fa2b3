"""Reading users' files within limits, writing ours atomically, and naming content by its hash."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from circuitkit.errors import InputError, shown

MB = 2**20


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file. Check the path.")
        if path.stat().st_size > limit:
            raise InputError(f"{path}: the file is over the limit of {limit // MB} MB. Use a smaller one.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and rights.") from None


def read_text(path: Path, limit: int, encoding: str = "utf-8", fix: str = "Save it as UTF-8.") -> str:
    try:
        text = read_bytes(path, limit).decode(encoding)
    except UnicodeError as error:
        line = error.object[: error.start].count(b"\n") + 1 if isinstance(error, UnicodeDecodeError) else 1
        raise InputError(f"{path}, line {line}: this is not {encoding} text. {fix}") from None
    if "\0" in text:
        raise InputError(f"{path}: this is not {encoding} text (it has NUL bytes, as UTF-16 does). {fix}")
    return text.removeprefix("\ufeff")


def parse_json(text: str) -> Any:
    """Parse JSON with its numbers left as typed: head `9.10` is not head `9.1`."""
    try:
        return json.loads(
            text, parse_int=str, parse_float=str, parse_constant=float, object_pairs_hook=_object
        )
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InputError(f"invalid JSON at {where}: {error.msg}. Correct it there.") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply. Flatten it.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {shown(key)} appears twice in one object. Keep one.")
        found[key] = value
    return found


def write_bytes(path: Path, content: bytes | bytearray, durable: bool = True) -> None:
    """Write under a temporary name, which becomes `path` once the file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def digest(*content: object) -> str:
    """Return a 128-bit key for JSON-like content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
