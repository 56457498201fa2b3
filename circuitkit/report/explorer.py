"""The data of the circuit that a reader can explore on the page. `explorer.js` draws it."""

import json
from collections import defaultdict

from circuitkit.circuits.names import stage_of
from circuitkit.report import mechanisms, words
from circuitkit.report.canvas import GREY, HELPS, HURTS
from circuitkit.report.details import Featured
from circuitkit.report.picture import EVERY_POSITION, Picture

MOST_EDGES, FIRST_SHOWN = 3000, 40


def explorer_data(featured: Featured) -> str:
    """Return the explorer's data as JSON."""
    picture, facts = Picture.of(featured.graph), _facts(featured)
    heads, stages = (
        {head["node"]: head for head in featured.heads},
        sorted({*map(stage_of, picture.positions)}),
    )
    nodes = [
        {
            "name": node,
            "row": 1 + stages.index(stage_of(node)),
            "column": picture.columns.index(positions[-1]),
            "at": [position for position in positions if position != EVERY_POSITION],
            "background": node in picture.background,
            "facts": facts[node],
            "pattern": heads.get(node, {}).get("pattern"),
        }
        for node, positions in picture.positions.items()
    ]
    for name, row in (("input", 0), ("logits", len(stages) + 1)):
        nodes.append({"name": name, "row": row, "column": 0, "at": [], "facts": []})
    data = {
        "nodes": nodes,
        "edges": [edge._asdict() for edge in picture.edges[:MOST_EDGES]],
        "nEdges": len(picture.edges),
        "firstShown": FIRST_SHOWN,
        "isOfNodes": picture.is_of_nodes,
        "groups": _groups(featured, picture),
        "tokens": next((head["tokens"] for head in featured.heads if head["tokens"]), []),
        "colours": {"helps": HELPS, "hurts": HURTS, "unscored": GREY},
    }
    return json.dumps(data, separators=(",", ":"))


def _facts(featured: Featured) -> dict[str, list[str]]:
    facts = defaultdict(list)
    for head in featured.heads:
        facts[head["node"]].append(mechanisms.head_line(head, featured.kept_at(head["node"])))
    for name in featured.entry.scores:
        for row in featured.under(name, "knockouts"):
            facts[row["node"]].append(f"Knockout under {name}: F changes by {words.change(row)}")
    return facts


def _groups(featured: Featured, picture: Picture) -> list[tuple[str, list[str]]]:
    """Return the circuit's own groups or, if it has none, each layer's heads. The MLPs are one in any
    case.
    """
    named = featured.graph.groups
    groups = {name: sorted(picture.positions.keys() & set(nodes)) for name, nodes in named.items()}
    of_layers = defaultdict(list)
    for node in picture.positions:
        if node.startswith("m") or not groups:
            of_layers["MLPs" if node.startswith("m") else f"layer {int(stage_of(node))}"].append(node)
    several = {name: nodes for name, nodes in of_layers.items() if len(nodes) > 1}
    return [(name, nodes) for name, nodes in (several | groups).items() if nodes]
