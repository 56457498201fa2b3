"""The circuit that a reader can explore. Each view is laid out here, and `explorer.js` shows one."""

import json
from collections import defaultdict
from typing import NamedTuple

from circuitkit.report.details import Featured
from circuitkit.report.figures.canvas import INK, THEMED, TONES
from circuitkit.report.graphs.layout import Curve, Layout, Point, lay_out
from circuitkit.report.graphs.scene import DASHES, Arrow, Scene, edge_counts, first_count, foldings, scene
from circuitkit.report.words import mechanisms, names
from circuitkit.report.words.numbers import change

MOST_LISTED = 50_000  # edges, in the lists of a node's inputs and outputs


class View(NamedTuple):
    folding: int  # the number of its way to fold
    n_edges: int
    scene: Scene
    layout: Layout


class Explorer(NamedTuple):
    foldings: list[str]
    edge_counts: list[int]
    first: View
    views: list[View]
    data: str  # JSON


def of(featured: Featured) -> Explorer:
    picture = featured.picture
    ways, counts = foldings(picture), edge_counts(picture)
    scenes = {
        (way, n): scene(picture, n, folding) for way, folding in enumerate(ways.values()) for n in counts
    }
    views = {choice: View(*choice, shown, lay_out(shown)) for choice, shown in scenes.items()}
    return Explorer(list(ways), counts, views[0, first_count(picture)], list(views.values()), _data(featured))


def _score(score: float | None) -> str:
    return "" if score is None else f"{score:+.3g}"


def _data(featured: Featured) -> str:
    picture, facts = featured.picture, defaultdict[str, list[str]](list)
    for node in picture.nodes:
        facts[node.name] += ["It is part of the background."] * node.is_background
        facts[node.name] += [f"It is kept only at {', '.join(node.positions)}."] * bool(node.positions)
        facts[node.name] += [f"Its score is {_score(node.score)}."] * (node.score is not None)
    for head in featured.heads:
        facts[head["node"]].append(
            mechanisms.head_line(head, featured.kept_at(head["node"])).replace("`", "")
        )
    for name in featured.entry.scores:
        for row in featured.under(name, "knockouts"):
            facts[row["node"]].append(
                f"{names.opening(names.under(name))}, removing it changes F by {change(row)}."
            )
    edges = [
        (edge.source, edge.target, edge.name, _score(edge.score)) for edge in picture.edges[:MOST_LISTED]
    ]
    note = "It reads every earlier node of the circuit, and every later one reads it." * picture.is_of_nodes
    note += " Only the edges that have a score are listed." * (picture.is_of_nodes and bool(edges))
    note += f" Only the circuit's {MOST_LISTED:,} strongest edges are listed." * (
        len(picture.edges) > MOST_LISTED
    )
    data = {"facts": [(node.name, facts[node.name]) for node in picture.nodes], "edges": edges, "note": note}
    return json.dumps(data, separators=(",", ":"))


def colour(tone: str) -> str:
    """Return a tone as CSS, which follows the page's theme."""
    plain = TONES.get(tone, INK)
    return f"var(--{THEMED[plain]}, {plain})"


def points(corners: list[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)


def path(curve: Curve) -> str:
    return f"M{points(curve.points[:1])}C{points(curve.points[1:])}"


def dashes(input: str) -> str:
    return " ".join(map(str, DASHES.get(input, ["none"])))


def sample(place: Point) -> Curve:
    return Curve.sample(*place)


def reading(arrow: Arrow) -> str:
    """List the edges that an arrow stands for."""
    return "\n".join(f"{edge.name} {_score(edge.score)}".strip() for edge in arrow.edges)
