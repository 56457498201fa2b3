"""The heat maps of `maps` and `paths`, and of heads' attention."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from circuitkit.report.figures.canvas import Panel, file_stem, label
from circuitkit.report.figures.heat_map import HeatCell, HeatMap
from circuitkit.report.summary import ViewRow
from circuitkit.report.words.mechanisms import cell_meaning, cell_reading

Column = Callable[[ViewRow], str]
_HEADINGS = {
    "heads": "Heads",
    "stream": "The residual stream after each layer",
    "mlps": "MLPs",
    "experts": "Experts",
}


class _Slice(NamedTuple):
    """These cells of a map make one figure for each intervention."""

    name: str
    title: str
    rows: list[ViewRow]
    column: Column
    x_label: str


def map_panels(cells: Sequence[ViewRow], taken: set[str]) -> dict[str, list[Panel]]:
    """Draw the maps of one model and task, under headings. All under one heading share a colour scale."""
    by_heading, panels = defaultdict(list), {}
    for row in cells:
        by_heading[f"Edges into {row['reader']}" if row["reader"] else _HEADINGS[row["map"]]].append(row)
    for heading, rows in by_heading.items():
        largest = max(abs(row["shown"]) for row in rows)
        panels[heading] = [x for one in _slices(rows) for x in _panels(one, largest, taken)]
    return panels


def _slices(rows: list[ViewRow]) -> Iterator[_Slice]:
    kind, reader = rows[0]["map"], rows[0]["reader"]
    if reader:
        yield _Slice(f"paths-{reader}", f"Edges into {reader}", rows, _head_label, "the edge's source: head")
        return
    named = [row for row in rows if not row["position"].isdecimal()]
    by_token = [row for row in rows if row["position"].isdecimal()]
    if kind in ("heads", "experts"):
        part, column = ("head", _head_label) if kind == "heads" else ("expert", _expert_label)
        for position in dict.fromkeys(row["position"] for row in reversed(named)):
            own = [row for row in named if row["position"] == position]
            yield _Slice(f"{kind}-{position}", f"Each {part} at {label(position, 20)}", own, column, part)
        yield _Slice(
            "heads-by-token",
            "Each layer's strongest head",
            _strongest_by_layer(by_token),
            _position_label,
            "token",
        )
        return
    title = "The stream" if kind == "stream" else "Each MLP"
    yield _Slice(f"{kind}-by-position", f"{title}, by position", named, _position_label, "position")
    yield _Slice(f"{kind}-by-token", f"{title}, by token", by_token, _position_label, "token")


def _panels(one: _Slice, largest: float, taken: set[str]) -> Iterator[Panel]:
    if not one.rows:
        return
    columns = {name: number for number, name in enumerate(dict.fromkeys(map(one.column, one.rows)))}
    layers = range(max(map(_layer, one.rows)), min(map(_layer, one.rows)) - 1, -1)
    names = [str(layer) if layer >= 0 else "input" for layer in layers]
    for intervention in dict.fromkeys(row["intervention"] for row in one.rows):
        own = [row for row in one.rows if row["intervention"] == intervention]
        cells = {
            (layers.index(_layer(row)), columns[one.column(row)]): HeatCell(row["shown"], cell_reading(row))
            for row in own
        }
        meaning = f"{cell_meaning(own[0])}, over {own[0]['n_examples']:,} examples"
        title = f"{one.title}, {intervention}\n" + label(f"{own[0]['model']}, {own[0]['task']}")
        heat_map = HeatMap(names, list(columns), cells, one.x_label, "layer", meaning, largest)
        yield heat_map.panel(file_stem(f"maps-{one.name}-{intervention}", taken), title)


def _strongest_by_layer(rows: list[ViewRow]) -> list[ViewRow]:
    best: dict[tuple[object, ...], ViewRow] = {}
    for row in rows:
        place = row["intervention"], row["position"], _layer(row)
        best[place] = max(best.get(place, row), row, key=lambda one: abs(one["shown"]))
    return list(best.values())


def _layer(row: ViewRow) -> int:
    return -1 if row["node"] == "input" else int(re.findall("[0-9]+", row["node"])[0])


def _head_label(row: ViewRow) -> str:
    return "MLP" if row["node"].startswith("m") else row["node"].partition(".h")[2] or "0"


def _expert_label(row: ViewRow) -> str:
    return row["node"].partition(".")[2].removeprefix("e")


def _position_label(row: ViewRow) -> str:
    """A token that differs between prompts is the first one's, in brackets."""
    token = _token_label(row["token"])
    return f"{label(row['position'], 12)} {token if row['one_token'] else f'({token})'}"


def _token_label(token: str) -> str:
    return label(token.strip() or repr(token), 13)


def pattern_panel(stem: str, head: ViewRow) -> Panel:
    tokens = list(map(_token_label, head["tokens"]))
    cells = {
        (y, x): HeatCell(weight, f"From {tokens[y]!r} to {tokens[x]!r}: {weight:.0%} of its attention.")
        for y, weights in enumerate(head["pattern"])
        for x, weight in enumerate(weights[: y + 1])
    }
    heat_map = HeatMap(
        tokens, tokens, cells, "to this token", "from this token", "share of its attention", None
    )
    return heat_map.panel(f"{stem}-attention-{head['node']}", f"{head['node']} on example {head['example']}")


def routing_panels(experts: Sequence[ViewRow], taken: set[str]) -> Iterator[Panel]:
    places = [tuple(map(int, re.findall("[0-9]+", row["expert"]))) for row in experts]
    layers, columns = (
        sorted({layer for layer, _ in places}, reverse=True),
        range(1 + max(n for _, n in places)),
    )
    for share, tokens in (("share", "tokens"), ("end_share", "last tokens")):
        cells = {
            (layers.index(layer), number): HeatCell(
                row[share], f"{row['expert']} is sent {row[share]:.1%} of the {tokens}."
            )
            for (layer, number), row in zip(places, experts, strict=True)
        }
        names = list(map(str, layers)), list(map(str, columns))
        heat_map = HeatMap(*names, cells, "expert", "layer", f"share of the {tokens} that it is sent", None)
        yield heat_map.panel(file_stem(f"routing-{tokens}", taken), f"Where the clean prompts' {tokens} go")
