"""A circuit for print: its nodes by layer and position, with its strongest edges."""

import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from circuitkit.circuits.names import stage_of
from circuitkit.report.canvas import GREY, HELPS, HURTS, INK, Panel, label, panel
from circuitkit.report.picture import Edge, Picture

MOST_EDGES = 40
BOXES_A_LINE = 14  # across all columns
DASHES = {"<q>": "--", "<k>": ":"}
BENDS = {"<q>": 0.2, "<k>": -0.2}  # so that a head's three edges from one source lie apart
LINE_INCHES = 0.3


class Box(NamedTuple):
    node: str
    x: float
    y: float


class Grid(NamedTuple):
    boxes: list[Box]
    rows: dict[str, float]  # a layer's label, and its first line
    borders: list[int]  # of the columns
    n_lines: int


def picture_panel(name: str, title: str, picture: Picture) -> Panel:
    grid = _grid(picture)
    return panel(name, title, 1.2 + LINE_INCHES * grid.n_lines, partial(_draw, picture, grid), wide=True)


def _grid(picture: Picture) -> Grid:
    """A layer's heads have a row, and its MLP the next. A full cell takes several lines."""
    columns, cells = picture.columns, defaultdict[float, dict[str, list[str]]](lambda: defaultdict(list))
    ends = {"input": columns[:1], "logits": columns[-1:]}
    for node, positions in (picture.positions | ends).items():
        for position in positions:
            cells[stage_of(node)][position].append(node)
    fullest = [max(len(row[column]) for row in cells.values()) for column in columns]
    widths = [max(1, round(count * min(1, BOXES_A_LINE / max(sum(fullest), 1)))) for count in fullest]
    borders = [sum(widths[:number]) for number in range(len(widths) + 1)]
    boxes, rows, line = [], dict[str, float](), 0
    for stage, row in sorted(cells.items()):
        if 0 <= stage < math.inf:
            rows.setdefault(str(int(stage)), line)
        for column, left, width in zip(columns, borders, widths, strict=False):
            for number, node in enumerate(row[column]):
                on_line = min(width, len(row[column]) - number // width * width)
                # Lone boxes alternate sides, or edges between them would all lie on one line.
                shift = width * (0.3 if line % 2 else -0.3) * (on_line == 1 and width > 1)
                boxes.append(
                    Box(node, left + (number % width + 0.5) * width / on_line + shift, line + number // width)
                )
        line += max(
            math.ceil(len(row[column]) / width) for column, width in zip(columns, widths, strict=True)
        )
    return Grid(boxes, rows, borders, line)


def _draw(picture: Picture, grid: Grid, axes: Axes) -> None:
    size, labels = 8 if grid.borders[-1] <= BOXES_A_LINE else 8 * BOXES_A_LINE / grid.borders[-1], {}
    for box in grid.boxes:
        is_faint = box.node in picture.background
        style = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": "#c5cad2" if is_faint else INK, "lw": 0.7}
        colour = GREY if is_faint else INK
        text = axes.text(
            box.x, box.y, box.node, size=size, color=colour, ha="center", va="center", bbox=style
        )
        labels[box.node] = text
    edges = picture.edges[:MOST_EDGES]
    largest = max((abs(edge.score or 0) for edge in edges), default=0) or 1
    for number, edge in reversed(list(enumerate(edges))):
        if {edge.source, edge.target} <= labels.keys():
            start, end = (labels[node].get_position() for node in (edge.source, edge.target))
            axes.add_patch(_arrow(edge, start, end, largest, f"edge-{number}"))
    for border in grid.borders[1:-1]:
        axes.axvline(border, color="#d9dde3", linewidth=0.8)
    middles = [(left + right) / 2 for left, right in zip(grid.borders, grid.borders[1:], strict=False)]
    axes.set_xticks(
        middles, [label(column, 16) for column in picture.columns], rotation=45 * (len(middles) > 8)
    )
    axes.set_yticks(list(grid.rows.values()), list(grid.rows))
    axes.set(xlim=(0, grid.borders[-1]), ylim=(-0.7, grid.n_lines - 0.3), ylabel="layer")
    axes.set_xlabel(_key(picture), size=8, color=GREY)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _arrow(
    edge: Edge, start: tuple[float, float], end: tuple[float, float], largest: float, name: str
) -> FancyArrowPatch:
    weight, part = math.sqrt(abs(edge.score or 0) / largest), edge.name.partition("@")[0][-3:]
    bend = BENDS.get(part, 0.08) / max(1, (end[1] - start[1]) / 6)
    return FancyArrowPatch(
        start,
        end,
        arrowstyle="-|>",
        connectionstyle=f"arc3,rad={bend}",
        color=GREY if edge.score is None else HURTS if edge.score < 0 else HELPS,
        linestyle=DASHES.get(part, "-"),
        linewidth=0.5 + 2 * weight,
        alpha=0.45 + 0.5 * weight,
        mutation_scale=7,
        shrinkA=7,
        shrinkB=8,
        gid=name,
    )


def _key(picture: Picture) -> str:
    n_edges, is_scored = len(picture.edges), any(edge.score is not None for edge in picture.edges)
    first = ["Every edge among these nodes is kept."] * picture.is_of_nodes
    if n_edges > MOST_EDGES:
        first.append(
            f"The {'strongest' if is_scored else 'first'} {MOST_EDGES} of {n_edges:,} edges are drawn."
        )
    second = ["Indigo helps and red hurts; width is strength."] * is_scored
    second += ["Dashed: into q. Dotted: into k."] * bool(n_edges)
    third = [f"Background: {label(' '.join(picture.background_names), 60)}"] * bool(picture.background_names)
    third += ["(faint boxes)"] * bool(picture.background)
    return "\n".join(" ".join(line) for line in (first, second, third) if line)
