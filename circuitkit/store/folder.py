"""A store's files by kind and key. Only sound files are handed out."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow
from pyarrow import parquet

from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.memo import cache_folder
from circuitkit.store import contents, schemas
from circuitkit.store.checked import FileFacts, checked_files
from circuitkit.store.places import FileEntry, Place, place_at

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT = 3
FEW_KEYS = 20  # up to so many files are looked up one by one


class FileKind(NamedTuple):
    suffix: str
    check: Callable[[bytes], FileFacts]


# By subfolder. Only a run's record, a lease, a checkpoint and what `--fresh` computes are ever written twice.
KINDS = {
    **dict.fromkeys(schemas.TABLES, FileKind(".parquet", contents.check_table)),
    **dict.fromkeys(
        ("graphs", "marks", "inputs", "reads", "renewals", "removals"), FileKind(".json", contents.check_json)
    ),
    **dict.fromkeys(("cache/means", "cache/parts"), FileKind(".safetensors", contents.check_array)),
    "runs": FileKind(".json", contents.check_record),
    "leases": FileKind(".json", contents.check_lease),
}
_KEY = re.compile(r"[0-9a-f]{32}|[0-9]{20}-[0-9a-f]{12}|[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")


class Folder:
    """With `repair`, this is a store as a run sees it: unsound files are moved aside, so that what they held
    is redone.
    """

    def __init__(self, location: str, repair: bool = False) -> None:
        self.location, self._repair = location, repair
        self.altered: dict[str, str] = {}  # the files that fail their check, and their kinds
        self.set_aside: set[str] = set()  # the kinds of which a damaged file has been moved
        self._entries: dict[str, FileEntry] = {}

    @cached_property
    def place(self) -> Place:
        return place_at(self.location)

    def name(self, kind: str, key: str) -> str:
        return f"{kind}/{key}{KINDS[kind].suffix}"

    def version(self) -> int | None:
        """Return None if there is no store here. One that this release cannot read is an error."""
        try:
            version = int(json.loads(self._local("store.json").read_bytes())["format"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f'{self.location}/store.json is damaged. Restore it: it holds {{"format": {FORMAT}}}.'
            ) from None
        if version > FORMAT:
            raise InputError(
                f"{self.location} has store format {version}, and this circuitkit reads up to {FORMAT}. "
                "Upgrade circuitkit, or use another store."
            )
        return version

    def check_writable(self) -> None:
        self.place.check_writable()
        if not self.version() and any(map(self.entries, KINDS)) and not self.version():
            raise InputError(
                f"{self.location} has no store.json, but has files where a store keeps its own. Choose "
                "another folder with `--store`."
            )

    def create(self) -> None:
        """Files of earlier formats stay as they are beside the new ones."""
        if self.version() != FORMAT:
            self.place.write("store.json", json.dumps({"format": FORMAT}).encode() + b"\n")

    def entries(self, kind: str) -> dict[str, FileEntry]:
        """List the files of a kind by key, sound or not.

        A listing is not atomic, so it is taken until two agree.
        """
        suffix, listed = KINDS[kind].suffix, self.place.list(kind)
        while kind == "results" and (again := self.place.list(kind)).keys() != listed.keys():
            listed = again
        names = sorted(name for name in listed if name.endswith(suffix) and not name.startswith("."))
        self._entries.update({f"{kind}/{name}": listed[name] for name in names})
        return {name.removesuffix(suffix): listed[name] for name in names}

    def survey(
        self, kind: str, keys: Collection[str] | None = None, trusting: bool = True
    ) -> dict[str, FileFacts]:
        """Return the sound files of a kind, or those among `keys`, in name order.

        Unless not `trusting`, a file that this machine has checked is read again only if it has changed.
        """
        checked = checked_files(cache_folder() / "stores" / f"{digest(FORMAT, self.location, kind)}.json")
        while True:
            whole = keys is None or len(keys) > FEW_KEYS
            listed = self.entries(kind) if whole else self._entries_of(kind, keys or ())
            wanted = list(listed) if keys is None else sorted(listed.keys() & set(keys))
            found = {key: checked.facts(key, listed[key]) if trusting else None for key in wanted}
            unchecked = [key for key, facts in found.items() if facts is None]
            try:
                self.paths(kind, unchecked)
                for key in unchecked:
                    checked.forget(key)
                    found[key] = facts = self._check(kind, key)
                    if facts is not None:
                        checked.note(key, listed[key], facts)
            except FileNotFoundError:  # deleted since the listing, as by a compaction
                continue
            if whole:
                checked.save(listed)
            return {key: facts for key, facts in found.items() if facts is not None}

    def _entries_of(self, kind: str, keys: Collection[str]) -> dict[str, FileEntry]:
        """Look the files up with no listing, so that the time does not grow with the store."""
        found = {}
        for key in keys:
            with suppress(FileNotFoundError):
                name = self.name(kind, key)
                found[key] = self._entries[name] = self.place.entry(name)
        return found

    def has(self, kind: str, key: str) -> bool:
        """Say whether the file is sound, and its values finite."""
        facts = self.survey(kind, [key]).get(key)
        return facts is not None and not facts.get("broken")

    def _check(self, kind: str, key: str) -> FileFacts | None:
        name = self.name(kind, key)
        content = self.path(kind, key).read_bytes()
        try:
            facts = KINDS[kind].check(content) if _KEY.fullmatch(key) else None
            if facts is not None and facts.get("run_id", key) == key:
                return facts
            fault = "is not under a name that circuitkit gave it, so it is taken for a copy"
        except contents.CutShort:
            fault = "is damaged"
        except contents.Altered:
            fault = "is damaged"
            if not self._repair:
                self.altered[name] = kind
        if self._repair:
            self.place.write(f"damaged/{name.replace('/', '-')}", content)
            self.place.delete(name)
            if _KEY.fullmatch(key):
                self.set_aside.add(kind)
            log.warning(
                "%s/%s %s. It is moved to damaged/; what is missing is redone.", self.location, name, fault
            )
        else:
            log.warning(
                "%s/%s %s. It is left out, and the next run sets it aside.", self.location, name, fault
            )
        return None

    def path(self, kind: str, key: str) -> Path:
        """Return a local file with its content."""
        return self._local(self.name(kind, key))

    def paths(self, kind: str, keys: Collection[str]) -> list[Path]:
        """A bucket's files are fetched several at a time."""
        if min(self.place.n_at_once, len(keys)) < 2:
            return [self.path(kind, key) for key in keys]
        with ThreadPoolExecutor(self.place.n_at_once) as threads:
            return list(threads.map(partial(self.path, kind), keys))

    def _local(self, name: str) -> Path:
        return self.place.local(name, self._entries.get(name) or self.place.entry(name))

    def read_table(self, kind: str, key: str, columns: list[str] | None = None) -> Any:
        """Read those of `columns` that the file has."""
        with parquet.ParquetFile(self.path(kind, key)) as file:
            return file.read(columns, use_threads=False)

    def read_json(self, kind: str, key: str) -> Any:
        return json.loads(self.path(kind, key).read_bytes())

    def read_array(self, kind: str, key: str) -> tuple[Any, dict[str, Any]]:
        return contents.as_array(self.path(kind, key).read_bytes())

    def find(self, kind: str, key: str, read: Callable[[str, str], T]) -> T | None:
        """Return `read(kind, key)`, if the file is sound.

        For a file that another process may delete meanwhile.
        """
        try:
            return read(kind, key) if self.has(kind, key) else None
        except FileNotFoundError:
            return None

    def write_table(self, kind: str, key: str, rows: Any, footer: Mapping[str, Any] | None = None) -> None:
        """`rows` is an Arrow table, or a list of dicts."""
        table = pyarrow.Table.from_pylist(rows, schemas.TABLES[kind]) if isinstance(rows, list) else rows
        self.write(kind, key, contents.of_table(table, footer))

    def write_json(self, kind: str, key: str, data: Mapping[str, Any]) -> None:
        self.write(kind, key, contents.of_json(data, sealed=kind != "runs"))

    def write_array(self, kind: str, key: str, array: Any, **facts: Any) -> None:
        self.write(kind, key, contents.of_array(array, facts))

    def write(self, kind: str, key: str, content: bytes | bytearray) -> None:
        self._entries.pop(name := self.name(kind, key), None)
        self.place.write(name, content)

    def delete(self, kind: str, key: str) -> None:
        self._entries.pop(name := self.name(kind, key), None)
        self.place.delete(name)

    def keep(self, kind: str, key: str, rows: Callable[[], list[dict[str, Any]]]) -> str:
        """Write a table, whose first column names its file, unless it is there. Returns `kind/key`."""
        if not self.has(kind, key):
            self.write_table(kind, key, [{schemas.TABLES[kind].names[0]: key, **row} for row in rows()])
        return f"{kind}/{key}"
