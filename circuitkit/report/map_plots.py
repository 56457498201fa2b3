"""Heat maps: of `maps` and `paths`, and of heads' attention."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from circuitkit.report.canvas import EFFECTS, INK, Panel, file_stem, label, panel
from circuitkit.report.mechanisms import cell_meaning, setting_of
from circuitkit.report.summary import ViewRow

N_MARKED = 8  # a map's strongest cells have their value written in
PATTERNS_A_ROW = 3
Column = Callable[[ViewRow], str]


def map_panels(cells: Sequence[ViewRow], taken: set[str]) -> Iterator[Panel]:
    """Draw the maps of one model and task. Each has denoising beside noising, on one scale."""
    by_map = defaultdict(list)
    for row in cells:
        by_map[row["map"]].append(row)

    def heat_map(name: str, title: str, rows: list[ViewRow], column: Column, x_label: str) -> Panel:
        names = list(dict.fromkeys(row["intervention"] for row in rows))
        height = min(2.2 + 0.13 * len({_layer(row) for row in rows}) + 0.4 * (x_label == "token"), 9)
        draw, where = (
            partial(_heat_map, rows, names, column, x_label),
            label(", ".join(setting_of(rows[0])[1:])),
        )
        return panel(
            file_stem(f"maps-{name}", taken), f"{title} ({where})", height, draw, len(names), wide=True
        )

    for kind, title in (("stream", "The stream after each layer"), ("mlps", "Each MLP")):
        for x_label, rows in _by_kind_of_position(by_map[kind]).items():
            yield heat_map(f"{kind}-by-{x_label}", title, rows, _position_label, x_label)
    heads = _by_kind_of_position(by_map["heads"])
    for position in dict.fromkeys(row["position"] for row in reversed(heads.get("position", []))):
        rows = [row for row in heads["position"] if row["position"] == position]
        yield heat_map(f"heads-{position}", f"Each head at {label(position, 20)}", rows, _head_label, "head")
    if "token" in heads:
        rows = _strongest_by_layer(heads["token"])
        yield heat_map("heads-by-token", "Each layer's strongest head", rows, _position_label, "token")
    for reader in dict.fromkeys(row["reader"] for row in by_map["paths"]):
        rows = [row for row in by_map["paths"] if row["reader"] == reader]
        yield heat_map(f"paths-{reader}", f"Each edge into {reader}", rows, _head_label, "source: head")


def _by_kind_of_position(rows: list[ViewRow]) -> dict[str, list[ViewRow]]:
    kinds = defaultdict(list)
    for row in rows:
        kinds["token" if row["position"].isdecimal() else "position"].append(row)
    return kinds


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


def _position_label(row: ViewRow) -> str:
    """A token that differs between prompts is the first one's, in brackets."""
    token = label(row["token"].strip() or repr(row["token"]), 12)
    return f"{label(row['position'], 12)} {token if row['one_token'] else f'({token})'}"


def _heat_map(
    rows: list[ViewRow], interventions: list[str], column: Column, x_label: str, panes: Sequence[Axes]
) -> None:
    columns = {name: number for number, name in enumerate(dict.fromkeys(map(column, rows)))}
    layers = range(min(map(_layer, rows)), max(map(_layer, rows)) + 1)
    scale = CenteredNorm(0, max(abs(row["shown"]) for row in rows) or 1)
    for axes, name in zip(panes, interventions, strict=True):
        grid = numpy.full((len(layers), len(columns)), numpy.nan)
        for row in (row for row in rows if row["intervention"] == name):
            grid[layers.index(_layer(row)), columns[column(row)]] = row["shown"]
        image = axes.imshow(grid, EFFECTS, scale, aspect="auto", origin="lower", interpolation="none")
        if len(columns) <= 14:
            _mark_strongest(axes, grid, scale.halfrange or 1)
        axes.set(title=f"{name}: {cell_meaning(rows[0], name)}", xlabel=x_label)
        _ticks(
            axes.set_xticks, list(columns), 24, rotation=90 if x_label == "token" or len(columns) > 14 else 0
        )
        if x_label == "position" and len(columns) > 4:
            axes.tick_params(axis="x", rotation=90)
        _ticks(axes.set_yticks, [str(layer) if layer >= 0 else "input" for layer in layers], 48)
        axes.tick_params(length=0)
    panes[0].set_ylabel("layer")
    legend = "rises above 0, falls below" if rows[0]["effect"] is None else "helps above 0, hurts below"
    panes[0].figure.colorbar(image, ax=panes, label=legend, shrink=0.9, pad=0.02)


def _mark_strongest(axes: Axes, grid: Any, largest: float) -> None:
    sizes = numpy.abs(numpy.nan_to_num(grid))
    for y, x in zip(*numpy.unravel_index(sizes.argsort(None)[-N_MARKED:], grid.shape), strict=True):
        if sizes[y, x] >= max(largest / 10, 0.005):
            colour = "white" if sizes[y, x] > largest / 2 else INK
            text = f"{grid[y, x]:.2f}".replace("0.", ".")
            axes.text(float(x), float(y), text, size=6, color=colour, ha="center", va="center")


def _ticks(set_ticks: Callable[..., object], names: list[str], most: int, **style: object) -> None:
    """Set as many ticks as have room."""
    step = math.ceil(len(names) / most)
    set_ticks(range(0, len(names), step), names[::step], size=7, **style)


def pattern_panels(stem: str, heads: list[ViewRow]) -> Iterator[Panel]:
    for start in range(0, len(heads), PATTERNS_A_ROW):
        some = heads[start : start + PATTERNS_A_ROW]
        name = f"{stem}-attention-{'-'.join(head['node'] for head in some)}"
        title = f"Attention on example {some[0]['example']}, from each row's token: white is 0, black 1"
        yield panel(name, title, 3.4, partial(_patterns, some), PATTERNS_A_ROW, wide=True)


def _patterns(heads: list[ViewRow], panes: Sequence[Axes]) -> None:
    tokens = [label(token.strip() or repr(token), 10) for token in heads[0]["tokens"]]
    for axes, head in zip(panes, heads, strict=False):
        axes.imshow(head["pattern"], "Greys", vmin=0, vmax=1, aspect="auto", interpolation="none")
        axes.set_title(head["node"])
        _ticks(axes.set_xticks, tokens, 24, rotation=90)
        _ticks(axes.set_yticks, tokens, 24)
        axes.tick_params(length=0)
    for axes in panes[len(heads) :]:
        axes.set_visible(False)
