"""Where a store's bytes live: a folder or a bucket."""

import os
import re
from pathlib import Path

from circuitkit.errors import InputError
from circuitkit.store.places.bucket import Bucket
from circuitkit.store.places.disk import Disk
from circuitkit.store.places.place import FileEntry, Place

__all__ = ["Bucket", "Disk", "FileEntry", "Place", "place_at", "resolve"]


def resolve(store: str | os.PathLike[str], start: Path | None = None) -> str:
    """Return a store's location: an absolute path, or `s3://bucket/prefix`."""
    text = os.fspath(store)
    if not (url := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(.*)", text, re.DOTALL)):
        return str(((start or Path()) / Path(text).expanduser()).absolute())
    if url[1].lower() != "s3":
        raise InputError(f"a store cannot be on `{url[1]}://`. Give a folder, or s3://bucket/prefix.")
    if not re.fullmatch(r"[\w.-]+(/[^?#*\[\]@]*)?", url[2]):  # not repeated: it may hold a secret
        raise InputError(
            "a store on S3 is s3://bucket/prefix, with none of @ ? # * [ ]. Credentials go in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and the server in AWS_ENDPOINT_URL."
        )
    path = url[2].rstrip("/")
    if {"", ".", ".."} & set(path.split("/")):
        raise InputError(
            f"s3://{path} has `//`, `.` or `..` among its folders, which S3 servers treat in different ways. "
            "Write it as s3://bucket/folder/folder."
        )
    return f"s3://{path}"


def place_at(location: str) -> Place:
    return Bucket(location) if location.startswith("s3://") else Disk(Path(location))
