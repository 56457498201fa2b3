"""Where a store's bytes live: a folder or a bucket.

A write is whole or absent; nothing is renamed or locked.
"""

import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from circuitkit.errors import InputError
from circuitkit.files import digest, write_bytes
from circuitkit.memo import cache_folder

log = logging.getLogger(__name__)
T = TypeVar("T")

OUTAGE_SECONDS = 300


class Entry(NamedTuple):
    size: int
    modified: float
    stamp: str  # changes whenever the content does


class Place(Protocol):
    """Names are relative, such as `runs/x.json`. A file that is not there raises FileNotFoundError."""

    def list(self, folder: str) -> dict[str, Entry]: ...
    def entry(self, name: str) -> Entry: ...
    def local(self, name: str, entry: Entry) -> Path: ...
    def write(self, name: str, content: bytes | bytearray) -> None: ...
    def delete(self, name: str) -> None: ...
    def check_writable(self) -> None: ...


def resolve(store: str | os.PathLike[str], start: Path | None = None) -> str:
    """A store's location: an absolute path, or `s3://bucket/prefix`."""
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
    return f"s3://{url[2].rstrip('/')}"


def place_at(location: str) -> Place:
    return Bucket(location) if location.startswith("s3://") else Disk(Path(location))


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root

    def list(self, folder: str) -> dict[str, Entry]:
        found = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.root / folder) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    if file.is_file():
                        found[file.name] = _on_disk(file.stat())
        return found

    def entry(self, name: str) -> Entry:
        try:
            return _on_disk((self.root / name).stat())
        except NotADirectoryError:
            raise FileNotFoundError(name) from None

    def local(self, name: str, entry: Entry) -> Path:
        return self.root / name

    def write(self, name: str, content: bytes | bytearray) -> None:
        write_bytes(self.root / name, content)

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def check_writable(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.root} cannot be a store: {nearest} is no folder that you can write to.")


def _on_disk(stat: os.stat_result) -> Entry:
    return Entry(stat.st_size, stat.st_mtime, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")


@lru_cache(maxsize=2)
def _client(settings: object) -> Any:
    """A new one when the AWS_ settings change. It tries each request once: `Bucket` does the waiting."""
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise InputError(
            "a store on S3 needs s3fs. Install the extra: `pip install '.[s3]'` in a checkout."
        ) from None
    quick = {"connect_timeout": 10, "retries": {"total_max_attempts": 1}}
    client = S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=quick)
    client.retries = 1
    return client


class Bucket:
    """Through s3fs. Each file is fetched once into the user's cache folder, where DuckDB reads it."""

    _answered: ClassVar[set[str]] = set()  # a server that never answered is more likely mistyped than down

    def __init__(self, url: str) -> None:
        self.url, self._copies = url, cache_folder() / "buckets" / digest(url)
        self._s3 = _client(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))

    def list(self, folder: str) -> dict[str, Entry]:
        files = []
        with suppress(FileNotFoundError):
            files = self._call(lambda: self._s3.ls(f"{self.url}/{folder}".rstrip("/"), detail=True))
        found = {f["name"].rpartition("/")[2]: _in_bucket(f) for f in files if f["type"] == "file"}
        current = {self._copy(f"{folder}/{name}", entry) for name, entry in found.items()}
        for stale in set((self._copies / folder).glob("[!.]*.*")) - current if folder else ():
            stale.unlink(missing_ok=True)
        return found

    def entry(self, name: str) -> Entry:
        return _in_bucket(self._call(lambda: self._s3.info(f"{self.url}/{name}")))

    def local(self, name: str, entry: Entry) -> Path:
        if not (path := self._copy(name, entry)).exists():
            write_bytes(path, self._call(lambda: self._s3.cat_file(f"{self.url}/{name}")))
        return path

    def write(self, name: str, content: bytes | bytearray) -> None:
        self._call(lambda: self._s3.pipe_file(f"{self.url}/{name}", bytes(content)))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self._s3.rm_file(f"{self.url}/{name}"))

    def check_writable(self) -> None:
        bucket = self.url.split("/")[2]
        try:
            self._call(
                lambda: self._s3.call_s3(
                    "list_objects_v2", Bucket=bucket, Prefix=self._s3.split_path(self.url)[1], MaxKeys=1
                )
            )
        except FileNotFoundError:
            raise InputError(
                f"{self.url}: there is no bucket `{bucket}`. Create it, or correct it."
            ) from None

    def _copy(self, name: str, entry: Entry) -> Path:
        return (path := self._copies / name).with_name(f"{digest(path.name, entry.stamp)}{path.suffix}")

    def _call(self, request: Callable[[], T]) -> T:
        """Errors are named by their type alone: their text can hold an endpoint's password."""
        from aiohttp import ClientError
        from botocore import exceptions

        began, pause = time.monotonic(), 0.5
        while True:
            try:
                answer = request()
            except FileNotFoundError:
                self._answered.add(self.url)
                raise
            except (
                PermissionError,
                exceptions.NoCredentialsError,
                exceptions.PartialCredentialsError,
            ) as error:
                raise InputError(
                    f"{self.url}: access is denied ({type(error).__name__}). Check AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and their rights."
                ) from None
            except (OSError, ClientError, exceptions.BotoCoreError) as error:
                cause = f"{self.url} does not answer ({type(error).__name__})"
                if self.url not in self._answered or time.monotonic() - began > OUTAGE_SECONDS:
                    raise ConnectionError(f"{cause}; check the server and AWS_ENDPOINT_URL") from None
                if pause < 1:
                    log.warning("%s. Trying again for up to %d minutes.", cause, OUTAGE_SECONDS // 60)
                time.sleep(pause := min(2 * pause, 8))
            else:
                self._answered.add(self.url)
                return answer


def _in_bucket(facts: dict[str, Any]) -> Entry:
    return Entry(facts["size"], facts["LastModified"].timestamp(), f"{facts['size']} {facts['ETag']}")
