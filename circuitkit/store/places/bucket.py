"""A store on S3, through s3fs. Each file is fetched once into the user's cache folder, for DuckDB to read."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from circuitkit.errors import InputError
from circuitkit.files import digest, write_bytes
from circuitkit.memo import cache_folder
from circuitkit.store.places.place import FileEntry

log = logging.getLogger(__name__)
T = TypeVar("T")

OUTAGE_SECONDS, FIRST_PAUSE, LONGEST_PAUSE = 300, 1.0, 8.0
SPARED_SECONDS = 3600  # a copy that a listing lacks may be newer than that listing, and in use
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_PASSING = ("RequestTimeout", "IncompleteBody", "OperationAborted")  # S3 sends these with 400 or 409


@lru_cache(maxsize=2)
def _client(settings: object) -> Any:
    """Return the client, which is a new one when the AWS_ settings change.

    It tries each request once: `Bucket` does the waiting.
    """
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


def _current_client() -> Any:
    return _client(tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_")))


class Bucket:
    """It asks for nothing outside `prefix/`, so a policy that grants only that folder is enough."""

    n_at_once = 10  # as many connections as the client keeps
    _answered: ClassVar[set[str]] = set()  # a server that never answered is more likely mistyped than down

    def __init__(self, url: str) -> None:
        self.url, self._copies = url, cache_folder() / "buckets" / digest(url)
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    def list(self, folder: str) -> dict[str, FileEntry]:
        start = f"{folder}/" if folder else ""
        found: dict[str, FileEntry] = {}
        following: dict[str, str] = {}
        while True:
            files, token = self._page(start, Delimiter="/", **following)
            found |= {name.removeprefix(start): entry for name, entry in files.items() if name != start}
            if token is None:
                break
            following = {"ContinuationToken": token}
        if folder:
            self._drop_old_copies(folder, found)
        return found

    def entry(self, name: str) -> FileEntry:
        """Look a file up by a listing: under a policy for one folder, HEAD calls a missing file forbidden."""
        files, _ = self._page(name, MaxKeys=1)
        if name not in files:
            raise FileNotFoundError(f"{self.url}/{name}")
        return files[name]

    def local(self, name: str, entry: FileEntry) -> Path:
        path = self._copy(name, entry)
        if not path.exists():
            try:
                content = self._call(lambda s3: s3.cat_file(f"{self.url}/{name}", max_concurrency=1))
            except InputError:
                self.entry(name)  # GET, too, may call a missing file forbidden
                raise
            write_bytes(path, content)
        return path

    def write(self, name: str, content: bytes | bytearray) -> None:
        self._call(lambda s3: s3.pipe_file(f"{self.url}/{name}", bytes(content)))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda s3: s3.rm_file(f"{self.url}/{name}"))

    def check_writable(self) -> None:
        try:
            self._call(
                lambda s3: s3.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            )
        except FileNotFoundError:
            raise InputError(
                f"{self.url}: there is no bucket `{self._bucket}`. Create it, or correct it."
            ) from None

    def _page(self, start: str, **options: object) -> tuple[dict[str, FileEntry], str | None]:
        """List files whose names begin so, and the token for the next page if there is one."""
        request = {"Bucket": self._bucket, "Prefix": self._prefix + start, **options}
        try:
            page = self._call(lambda s3: s3.call_s3("list_objects_v2", **request))
        except FileNotFoundError:  # there is no such bucket
            return {}, None
        files = {
            file["Key"].removeprefix(self._prefix): FileEntry(
                file["Size"], file["LastModified"].timestamp(), f"{file['Size']} {file['ETag']}"
            )
            for file in page.get("Contents", ())
        }
        return files, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _copy(self, name: str, entry: FileEntry) -> Path:
        path = self._copies / name
        return path.with_name(f"{digest(path.name, entry.stamp)}{path.suffix}")

    def _drop_old_copies(self, folder: str, listed: dict[str, FileEntry]) -> None:
        current = {self._copy(f"{folder}/{name}", entry) for name, entry in listed.items()}
        for copy in set((self._copies / folder).glob("[!.]*.*")) - current:
            with suppress(FileNotFoundError):
                if time.time() - copy.stat().st_mtime > SPARED_SECONDS:
                    copy.unlink()

    def _call(self, request: Callable[[Any], T]) -> T:
        """Errors are named by their type or code alone: their text can hold an endpoint's password."""
        from aiohttp import ClientError
        from botocore import exceptions

        began, pause, renewed = time.monotonic(), FIRST_PAUSE, False
        while True:
            try:
                answer = request(_current_client())
            except FileNotFoundError:
                self._answered.add(self.url)
                raise
            except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
                raise self._denied(type(error).__name__) from None
            except (OSError, ClientError, exceptions.BotoCoreError) as error:
                status, code = _reply_in(error)
                if code in _EXPIRED and not renewed:
                    _client.cache_clear()  # a new client reads the credentials again
                    renewed = True
                    continue
                if isinstance(error, PermissionError) or code in _EXPIRED:
                    raise self._denied(code) from None
                cause = f"{self.url} {'fails' if status else 'does not answer'} ({code})"
                may_pass = _may_pass(status, code) if status else self.url in self._answered
                if not may_pass or time.monotonic() - began > OUTAGE_SECONDS:
                    raise ConnectionError(f"{cause}; check the server and AWS_ENDPOINT_URL") from None
                if pause == FIRST_PAUSE:
                    log.warning("%s. Trying again for up to %d minutes.", cause, OUTAGE_SECONDS // 60)
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._answered.add(self.url)
                return answer

    def _denied(self, code: str) -> InputError:
        return InputError(
            f"{self.url}: access is denied ({code}). Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE, and their rights."
        )


def _reply_in(error: Exception) -> tuple[int, str]:
    """Return the server's HTTP status and error code; or 0 and the error's type, if it sent no reply."""
    reply = getattr(error.__cause__, "response", None)
    if not reply:
        return 0, type(error).__name__
    return reply["ResponseMetadata"]["HTTPStatusCode"], reply["Error"]["Code"]


def _may_pass(status: int, code: str) -> bool:
    """Say whether the same request could succeed later. A server that rejects it will reject it again."""
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return status not in (HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED)
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or code in _PASSING
