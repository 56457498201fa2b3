"""What a person has marked on an attribution graph: in the file's `qParams`, or in a Neuronpedia URL."""

from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from circuitkit.errors import InputError, at, shown
from circuitkit.files import parse_json

_KEYS = ("pinnedIds", "supernodes", "clerps")


class Pins(NamedTuple):
    """Nodes are given by their ids in the graph."""

    pinned: list[str]
    supernodes: dict[str, list[str]]
    labels: dict[str, str]


def pins_in_url(url: str) -> dict[str, str]:
    """Return the URL's marks, under the keys of `qParams`. Nothing is fetched."""
    try:
        query = parse_qs(urlsplit(url.strip()).query)
    except ValueError:
        query = {}
    if not (found := {key: query[key][-1] for key in _KEYS if key in query}):
        raise InputError(
            f"`pins` is {shown(url)}, which has no `pinnedIds` or `supernodes`. Paste the whole URL from "
            "Neuronpedia, in quotes."
        )
    return found


def pins_of(marks: dict[str, Any]) -> Pins:
    pinned = marks.get("pinnedIds") or []
    pinned = pinned.split(",") if isinstance(pinned, str) else pinned
    if not isinstance(pinned, list):
        raise InputError(f"`pinnedIds` is {shown(pinned)}. It must list node ids.")
    supernodes: dict[str, list[str]] = {}
    for label, *ids in _rows(marks, "supernodes"):
        name, number = label, 1
        while name in supernodes:  # the viewer lets two have one name
            name = f"{label} ({(number := number + 1)})"
        supernodes[name] = ids
    labels = {row[0]: row[-1] for row in _rows(marks, "clerps") if len(row) > 1}
    return Pins([text for x in pinned if (text := str(x).strip())], supernodes, labels)


def _rows(marks: dict[str, Any], key: str) -> list[list[str]]:
    rows = marks.get(key) or []
    with at(f"`{key}`"):
        rows = parse_json(rows) if isinstance(rows, str) else rows
        if not (isinstance(rows, list) and all(isinstance(row, list) and row for row in rows)):
            raise InputError("this is no list of lists. If it is from a URL, copy all of that again.")
    return [list(map(str, row)) for row in rows]
