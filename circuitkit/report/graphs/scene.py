"""The boxes and arrows of one view of a circuit: so many of its edges, with some nodes folded together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from circuitkit.circuits.names import is_unit
from circuitkit.report.graphs.picture import Edge, Node, Picture

Folding = Mapping[str, list[str]]  # a box's name, and the nodes in it
UNFOLDED, BY_LAYER, BY_GROUP = "nothing", "each layer's heads", "the circuit's groups"
FIRST_EDGES, MOST_EDGES = 40, 200  # a denser drawing cannot be read
MOST_BOXES = 200
DASHES = {"q": (6, 3), "k": (1.5, 3)}  # by the input of a head that an edge goes into


class Box(NamedTuple):
    name: str
    members: tuple[Node, ...]

    @property
    def stage(self) -> float:
        return self.members[len(self.members) // 2].stage

    @property
    def positions(self) -> str:
        """Return where its nodes are kept. It is empty if that is everywhere, or differs among them."""
        first, *others = {node.positions for node in self.members}
        return "" if others else ", ".join(first)

    @property
    def tone(self) -> str:
        if all(node.is_background for node in self.members):
            return "background"
        first, *others = {_tone(node.score) for node in self.members}
        return "unscored" if others else first


class Arrow(NamedTuple):
    """It stands for the edges from one box to another that have one sign, and one input of a head."""

    source: int  # a box's number
    target: int
    tone: str  # helps, hurts or unscored
    input: str
    edges: list[Edge]
    weight: float  # from 0 to 1, for the strongest arrow


class KeyEntry(NamedTuple):
    text: str
    tone: str
    input: str = ""
    is_box: bool = False


class Scene(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]  # the strongest last, so that it is on top
    is_layered: bool  # whether each box is in one layer
    caption: str

    @property
    def key(self) -> list[KeyEntry]:
        """Return the kinds of arrow and box that it has."""
        tones, inputs = {x.tone for x in self.arrows}, {x.input for x in self.arrows}
        meanings = {"helps": "helps the behaviour", "hurts": "works against the behaviour"}
        entries = [
            KeyEntry(f"{text}; wider is stronger", tone) for tone, text in meanings.items() if tone in tones
        ]
        entries += [KeyEntry("an edge with no score", "unscored")] * ("unscored" in tones)
        for name, word in (("q", "query"), ("k", "key"), ("v", "value")):
            entries += [KeyEntry(f"into a head's {word}", "unscored", name)] * (name in inputs)
        meanings["background"] = "background: kept, but not claimed"
        of_boxes = {box.tone for box in self.boxes}
        return entries + [
            KeyEntry(text, tone, is_box=True) for tone, text in meanings.items() if tone in of_boxes
        ]


def _tone(score: float | None) -> str:
    return "unscored" if score is None else "hurts" if score < 0 else "helps"


def foldings(picture: Picture) -> dict[str, Folding]:
    """Return the ways to fold this circuit. The first is the one to show first."""
    by_layer = defaultdict(list)
    for node in picture.nodes:
        if node.name.startswith("a") and "." in node.name and not is_unit(node.name):
            by_layer[f"layer {node.stage:g} heads"].append(node.name)
    several = {name: nodes for name, nodes in by_layer.items() if len(nodes) > 1}
    ways: dict[str, Folding] = {
        name: way for name, way in ((BY_LAYER, several), (BY_GROUP, picture.groups)) if way
    }
    is_crowded = picture.is_of_nodes and len(picture.nodes) > MOST_BOXES and BY_LAYER in ways
    return ways if is_crowded else {UNFOLDED: {}, **ways}


def edge_counts(picture: Picture) -> list[int]:
    """Return the numbers of edges that a reader can thin the drawing to."""
    most = min(len(picture.edges), MOST_EDGES)
    return [*(count for count in (10, 20, FIRST_EDGES, 100) if count < most), most]


def first_count(picture: Picture) -> int:
    """A circuit of nodes starts with fewer, since all of its boxes are there too."""
    return min(len(picture.edges), FIRST_EDGES // 2 if picture.is_of_nodes else FIRST_EDGES)


def scene(picture: Picture, n_edges: int, folding: Folding) -> Scene:
    """A circuit of edges keeps only the boxes that these edges touch. One of nodes keeps them all."""
    boxes, edges = _boxes(picture, folding), picture.edges[:n_edges]
    if not picture.is_of_nodes:
        touched = {name for edge in edges for name in (edge.source, edge.target)} or {"input", "logits"}
        boxes = [box for box in boxes if any(node.name in touched for node in box.members)]
    number_of = {node.name: number for number, box in enumerate(boxes) for node in box.members}
    bundles: dict[tuple[int, int, str, str], list[Edge]] = defaultdict(list)
    for edge in edges:
        source, target = number_of[edge.source], number_of[edge.target]
        is_folded = len(boxes[source].members) + len(boxes[target].members) > 2
        if source != target:
            bundles[source, target, _tone(edge.score), "" if is_folded else edge.input].append(edge)
    n_inside = len(edges) - sum(map(len, bundles.values()))
    caption = " ".join(
        _caption(picture, len(edges), len(picture.nodes) - len(number_of), n_inside, bool(folding))
    )
    is_layered = all(len({node.stage for node in box.members}) == 1 for box in boxes)
    return Scene(boxes, _arrows(bundles), is_layered, caption)


def _boxes(picture: Picture, folding: Folding) -> list[Box]:
    """A node that is in several groups goes into the largest."""
    by_size = sorted(folding.items(), key=lambda group: len(group[1]))
    group_of, members = {node: name for name, nodes in by_size for node in nodes}, defaultdict(list)
    for node in picture.nodes:
        members[node.name in group_of, group_of.get(node.name, node.name)].append(node)
    return [
        Box(f"{name} ({len(nodes)})" if is_group else name, tuple(nodes))
        for (is_group, name), nodes in members.items()
    ]


def _arrows(bundles: Mapping[tuple[int, int, str, str], list[Edge]]) -> list[Arrow]:
    """An infinite score, as ACDC gives, is drawn as wide as the largest finite one."""
    sizes = {key: sum(abs(edge.score or 0) for edge in edges) for key, edges in bundles.items()}
    largest = max(filter(math.isfinite, sizes.values()), default=0) or 1
    arrows = (Arrow(*key, edges, math.sqrt(min(sizes[key] / largest, 1))) for key, edges in bundles.items())
    return sorted(arrows, key=lambda arrow: arrow.weight)


def _caption(picture: Picture, n_drawn: int, n_hidden: int, n_inside: int, is_folded: bool) -> Iterator[str]:
    n_edges, is_scored = len(picture.edges), any(edge.score is not None for edge in picture.edges)
    yield "Information flows upwards, from the input to the logits."
    if picture.is_of_nodes:
        yield "Every edge among these nodes is kept."
    if n_drawn < n_edges:
        which = "edges that have a score" if picture.is_of_nodes else "edges"
        yield f"The {'strongest' if is_scored else 'first'} {n_drawn} of {n_edges:,} {which} are drawn."
    elif picture.is_of_nodes and n_edges:
        yield f"Only the {n_edges} with a score are drawn."
    if n_hidden:
        yield f"Nodes that none of them touches are hidden ({n_hidden:,})."
    if is_folded and n_edges:
        yield "Between folded boxes, edges that help and edges that hurt have separate arrows."
    if n_inside:
        yield f"Edges inside a folded box are not drawn ({n_inside:,})."
    if picture.background and not any(node.is_background for node in picture.nodes):
        names = ", ".join(picture.background[:8]) + " and more" * bool(picture.background[8:])
        yield f"Its background is kept too, and is not drawn: {names}."
