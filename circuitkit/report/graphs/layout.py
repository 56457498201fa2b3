"""Where a scene's boxes and arrows go, in pixels from the top left. Graphviz routes the arrows."""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy

from circuitkit.report.graphs.scene import Scene

Point = tuple[float, float]
FONT_SIZE, LETTER = 12, 7.3  # a letter of a fixed-width font is this wide
BOX_HEIGHT, GAP, MARGIN, KEY_LINE = 22, 10, 8, 17
LEAST_WIDTH, LONGEST_LABEL, BOXES_A_LINE = 330, 40, 9
# These are tried in turn. Where a curve cuts a box's corner, more room or straight lines mend that.
SPACINGS: tuple[dict[str, object], ...] = (
    {"nodesep": 0.16, "ranksep": 0.3},
    {"nodesep": 0.24, "ranksep": 0.42},
    {"nodesep": 0.24, "ranksep": 0.42, "splines": "polyline"},
    {"nodesep": 0.4, "ranksep": 0.7, "splines": "polyline"},
)
INCH = 72  # Graphviz takes sizes in inches, and gives places in points


class Frame(NamedTuple):
    """This is one box, by its middle."""

    label: str
    x: float
    y: float
    width: float

    @property
    def corner(self) -> Point:
        return self.x - self.width / 2, self.y - BOX_HEIGHT / 2


class Curve(NamedTuple):
    """This is one arrow."""

    points: list[Point]  # of a cubic spline: its start, and then three for each piece
    tip: Point
    width: float

    @classmethod
    def sample(cls, x: float, y: float) -> "Curve":
        """Return a short, level arrow, for the key."""
        return cls([(x + 8 * step, y) for step in range(4)], (x + 30, y), 1.8)

    @property
    def head(self) -> list[Point]:
        """Return the corners of the triangle from the spline's end to the tip."""
        (x, y), (tip_x, tip_y) = self.points[-1], self.tip
        scale = (2.2 + self.width / 2) / (math.hypot(tip_x - x, tip_y - y) or 1)
        across_x, across_y = (tip_y - y) * scale, (x - tip_x) * scale
        return [self.tip, (x + across_x, y + across_y), (x - across_x, y - across_y)]


class Layout(NamedTuple):
    width: float
    height: float
    frames: list[Frame]  # in the order of the scene's boxes
    curves: list[Curve]  # in the order of its arrows
    headings: list[Frame]  # of the columns, if each is a position
    key: list[Point]  # where each entry of the scene's key starts
    n_stray: int = 0  # arrows that pass through a box at neither of their ends

    @property
    def warning(self) -> str:
        return f"Arrows that pass behind a box that is not theirs: {self.n_stray}." * bool(self.n_stray)


def lay_out(scene: Scene) -> Layout:
    """The key comes first, and the drawing under it."""
    top = MARGIN + KEY_LINE * len(scene.key) + GAP * bool(scene.key)
    layout = _routed(scene, top) if scene.arrows else _by_position(scene, top)
    key: list[Point] = [(MARGIN, MARGIN + KEY_LINE * (number + 0.5)) for number in range(len(scene.key))]
    return layout._replace(
        width=max(layout.width + MARGIN, LEAST_WIDTH), height=layout.height + MARGIN, key=key
    )


def _frame(label: str) -> Frame:
    label = "".join(letter if letter.isprintable() else " " for letter in label)
    label = label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 9]}\u2026{label[-8:]}"
    return Frame(label, 0, 0, round(12 + LETTER * len(label)))


def _by_position(scene: Scene, top: float) -> Layout:
    """With no arrows to route, each layer has a row and each position a column."""
    frames, cells = [_frame(box.name) for box in scene.boxes], defaultdict(list)
    for number, box in enumerate(scene.boxes):
        cells[box.positions, box.stage].append(number)
    columns = sorted(dict.fromkeys(at for at, _ in cells), key=_order_of_position)
    fullest = {at: max(len(some) for (own, _), some in cells.items() if own == at) for at in columns}
    a_line = {
        at: max(1, round(n * min(1, BOXES_A_LINE / sum(fullest.values())))) for at, n in fullest.items()
    }
    tops, y = {}, top + (BOX_HEIGHT + GAP) * (columns != [""])
    for stage in sorted({stage for _, stage in cells}, reverse=True):
        tops[stage] = y
        y += (BOX_HEIGHT + 6) * max(math.ceil(len(cells.get((at, stage), ())) / a_line[at]) for at in columns)
    headings, left = [], float(MARGIN)
    for at in columns:
        own = {stage: some for (position, stage), some in cells.items() if position == at}
        pitch = GAP + max(frames[number].width for some in own.values() for number in some)
        for stage, some in own.items():
            for place, number in enumerate(some):
                line, slot = divmod(place, a_line[at])
                x = left + pitch * slot + frames[number].width / 2
                frames[number] = frames[number]._replace(x=x, y=tops[stage] + (BOX_HEIGHT + 6) * (line + 0.5))
        heading = _frame(f"at {at}" if at else "everywhere")
        headings.append(heading._replace(x=left + heading.width / 2, y=top + BOX_HEIGHT / 2))
        left += max(pitch * a_line[at], heading.width) + GAP
    return Layout(left - GAP, y, frames, [], headings if columns != [""] else [], [])


def _order_of_position(position: str) -> tuple[bool, bool, int]:
    """The order of named positions in a prompt is not known here, so the first to be used comes first."""
    return bool(position), position == "end", int(position) if position.isdecimal() else -1


def _routed(scene: Scene, top: float) -> Layout:
    """Return the first layout in which no arrow strays, or else the best."""
    tried = []
    for spacing in SPACINGS:
        layout = _by_graphviz(scene, top, spacing)
        tried.append(layout._replace(n_stray=_n_stray(scene, layout)))
        if not tried[-1].n_stray:
            break
    return min(tried, key=lambda layout: layout.n_stray)


def _n_stray(scene: Scene, layout: Layout) -> int:
    middles = numpy.array([(frame.x, frame.y) for frame in layout.frames])
    halves = numpy.array([(frame.width / 2, BOX_HEIGHT / 2) for frame in layout.frames])
    t = numpy.linspace(0, 1, 120)
    weights = numpy.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], axis=1)
    count = 0
    for arrow, curve in zip(scene.arrows, layout.curves, strict=True):
        entered = set[int]()
        for start in range(0, len(curve.points) - 1, 3):
            line = weights @ numpy.array(curve.points[start : start + 4])
            near = numpy.flatnonzero(
                ((middles + halves > line.min(0)) & (middles - halves < line.max(0))).all(1)
            )
            entered.update(near[(abs(line[:, None] - middles[near]) < halves[near]).all(2).any(0)].tolist())
        count += bool(entered - {arrow.source, arrow.target})
    return count


def _by_graphviz(scene: Scene, top: float, spacing: dict[str, object]) -> Layout:
    """Graphviz is given numbers and sizes only, and never a user's text."""
    import pygraphviz

    frames = [_frame(f"{box.name}@{box.positions}" if box.positions else box.name) for box in scene.boxes]
    graph = pygraphviz.AGraph(directed=True, strict=False, rankdir="BT", nslimit=4, **spacing)
    graph.node_attr.update(shape="box", label="", fixedsize="true", height=BOX_HEIGHT / INCH)
    graph.edge_attr.update(arrowsize=0.6)
    for number, frame in enumerate(frames):
        graph.add_node(number, width=frame.width / INCH)
    if scene.is_layered:
        _keep_layers_in_order(graph, scene)
    for number, (arrow, ports) in enumerate(zip(scene.arrows, _ports(scene), strict=True)):
        graph.add_edge(arrow.source, arrow.target, key=number, weight=1 + round(4 * arrow.weight), **ports)
    graph.layout(prog="dot")
    left, _, right, upper = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.removeprefix("e,").split(","))
        return round(x - left + MARGIN, 1), round(upper - y + top, 1)

    for number, frame in enumerate(frames):
        frames[number] = Frame(frame.label, *point(graph.get_node(number).attr["pos"]), frame.width)
    curves = []
    for number, arrow in enumerate(scene.arrows):
        tip, *points = map(point, graph.get_edge(arrow.source, arrow.target, number).attr["pos"].split())
        curves.append(Curve(points, tip, round(0.9 + 3 * arrow.weight, 2)))
    return Layout(right - left + MARGIN, upper + top, frames, curves, [], [])


def _ports(scene: Scene) -> list[dict[str, str]]:
    """Give arrows between the same two boxes ends of their own.

    Otherwise Graphviz routes only one of them, and draws the others beside it, whatever is in the way.
    """
    n_earlier, ports = Counter[frozenset[int]](), []
    for arrow in reversed(scene.arrows):  # the strongest goes from middle to middle
        tail, head = divmod(n_earlier[pair := frozenset((arrow.source, arrow.target))], 3)
        n_earlier[pair] += 1
        ports.append(
            {"tailport": ("c", "nw", "ne")[tail], "headport": ("c", "sw", "se")[head]} if tail or head else {}
        )
    return ports[::-1]


def _keep_layers_in_order(graph: Any, scene: Scene) -> None:
    """Each stage's boxes share a row with an unseen point, and a chain of those orders the rows."""
    rows = defaultdict(list)
    for number, box in enumerate(scene.boxes):
        rows[box.stage].append(number)
    anchors = {stage: f"row{number}" for number, stage in enumerate(sorted(rows))}
    for stage, anchor in anchors.items():
        graph.add_node(anchor, width=0.01)
        graph.add_subgraph([anchor, *rows[stage]], rank="same")
    for lower, upper in pairwise(anchors.values()):
        graph.add_edge(lower, upper, style="invis")
