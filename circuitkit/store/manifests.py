"""A run's manifest: the names of its results.

Rows that an earlier manifest has are pointed at, not repeated.
"""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from circuitkit.files import digest
from circuitkit.store.checked import FileFacts
from circuitkit.store.folder import Folder

MAX_SOURCES = 16  # so that a query opens few files, however many runs there have been
ManifestRow = dict[str, Any]


def files_of(manifests: Mapping[str, FileFacts], name: str) -> list[str]:
    """Return a manifest and those that it points at."""
    return [name, *manifests.get(name, {}).get("sources", ())]


def findings_key(name: str) -> str:
    """Name the file in which a migration adds an earlier audit's findings to a manifest."""
    return digest("findings", name)


def _content_of(folder: Folder, name: str) -> str | None:
    """Return the hash of its rows. None if it or one that it points at is unsound, or it is of format 1."""
    own = folder.survey("manifests", [name])
    sources = files_of(own, name)[1:]
    if own and len(folder.survey("manifests", sources)) == len(sources):
        return own[name].get("content")
    return None


def read_manifest(folder: Folder, name: str, *columns: str) -> list[ManifestRow]:
    """Read some columns of each row, with the `manifest` and the `ordinal` under which that row is written
    out.
    """
    written = folder.read_table(
        "manifests", name, ["manifest", "ordinal", "source", "start", "span", *columns]
    )
    rows, sources = [], {}
    for row in written.to_pylist():
        if not (source := row.get("source")):
            rows.append(row)
            continue
        if source not in sources:  # by column: few of its rows are wanted
            sources[source] = folder.read_table("manifests", source, ["ordinal", *columns]).to_pydict()
        first = bisect_left(sources[source]["ordinal"], row["start"])
        for index in range(first, first + row["span"]):
            rows.append({"manifest": source} | {key: cells[index] for key, cells in sources[source].items()})
    return rows


def write_manifest(
    folder: Folder, rows: Sequence[ManifestRow], earlier: str | None, bulk: Callable[[int], ManifestRow]
) -> str:
    """Return its name. `bulk(ordinal)` gives a row's long columns, which follow from its others."""
    hashes = [hashlib.sha256(repr(row).encode()).digest()[:8] for row in rows]
    contents = [int.from_bytes(bytes_, "little", signed=True) for bytes_ in hashes]
    whole, known = digest(contents), {}
    if earlier and (earlier_whole := _content_of(folder, earlier)):
        if earlier_whole == whole:
            return earlier
        known = {row["content"]: row for row in read_manifest(folder, earlier, "content")}
    uses = Counter(known[content]["manifest"] for content in contents if content in known)
    sources = sorted(name for name, _ in uses.most_common(MAX_SOURCES))
    written: list[ManifestRow] = []
    for ordinal, (row, content) in enumerate(zip(rows, contents, strict=True)):
        old, last = known.get(content), written[-1] if written else {}
        if old is None or old["manifest"] not in sources:
            written.append({"ordinal": ordinal, "content": content, **row, **bulk(ordinal)})
        elif last.get("source") == old["manifest"] and last["start"] + last["span"] == old["ordinal"]:
            last["span"] += 1
        else:
            written.append(
                {"ordinal": ordinal, "source": old["manifest"], "start": old["ordinal"], "span": 1}
            )
    name = digest(
        whole, [(row["ordinal"], row["source"], row["start"]) for row in written if "source" in row]
    )
    named = [{"manifest": name, **row} for row in written]
    folder.write_table("manifests", name, named, {"content": whole, "sources": sources})
    return name
