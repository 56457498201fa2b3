"""A graph as our JSON or as EAP-IG's."""

import math
from typing import Any

from circuitkit.circuits.circuit import empty
from circuitkit.circuits.formats import describe_shape
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import is_unit
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.errors import InputError


def _lists(graph: Graph) -> dict[str, Any]:
    lists = {"nodes": graph.nodes, "edges": graph.edges, "removed": graph.removed}
    return {key: sorted(names) for key, names in lists.items() if names is not None}


def as_data(graph: Graph) -> dict[str, Any]:
    data = _lists(graph)
    if graph.always:
        data["always"] = sorted(graph.always)
    if graph.groups:
        data["groups"] = {name: sorted(nodes) for name, nodes in graph.groups.items()}
    if graph.shape:
        data["model"] = describe_shape(graph.shape, graph.d_model)
    data |= _in_both_formats(graph)
    if graph.dictionaries:
        data["dictionaries"] = {site: one.as_data() for site, one in graph.dictionaries.items()}
    if graph.labels:
        data["labels"] = dict(graph.labels)
    if graph.traced:
        data["traced"] = graph.traced.as_data()
    if graph.directions:
        data["directions"] = graph.directions.rows.tolist()
    if isinstance(graph.scores, ScoreTable):
        data["score_table"] = graph.scores.as_data()
    elif graph.scores:
        data["scores"] = dict(graph.scores)
    return data


def as_plain_list(graph: Graph) -> list[str] | dict[str, list[str]]:
    """Return a list of heads as a paper gives it, by class if it has classes. Its background stays
    unstated.
    """
    heads = sorted(graph.nodes or ())
    classes = {name: [x for x in heads if x.partition("@")[0] in some] for name, some in graph.groups.items()}
    return classes or heads


def _in_both_formats(graph: Graph) -> dict[str, object]:
    """Other tools pass these keys over."""
    keys = {"background": sorted(graph.background), "found_on": " ".join(sorted(graph.found_on))}
    return {key: value for key, value in keys.items() if value}


def _eap_ig(graph: Graph) -> dict[str, Any]:
    """It marks the pruned edges. A splice takes the unpruned circuit, which goes under our key `listed`."""
    shape = graph.shape
    if not (shape and graph.d_model):
        raise InputError(
            "EAP-IG's format lists the model's whole graph, and this circuit does not say which model it is "
            'for. Name it: `--model gpt2`, or `to_json(path, format="eap-ig", model="gpt2")`.'
        )
    if shape.irregular:
        raise InputError("EAP-IG's format takes every layer for attention and an MLP. Export our JSON.")
    circuit = graph.fit(shape, graph.d_model) if graph.marks_circuit else empty(shape)
    scored = next(iter(graph.scores), "")
    if circuit.units or is_unit(scored):
        raise InputError(
            "EAP-IG's format has no hidden units, experts, features or directions. Export our JSON."
        )
    if circuit.positions or "@" in scored:
        raise InputError("EAP-IG's format has no positions. Remove each `@position`, or export our JSON.")
    kept = circuit.edge_names()
    live = {"logits", *(edge.partition("->")[0] for edge in kept)}
    nodes: dict[str, Any] = {name: {"in_graph": name in live} for name in shape.node_names}
    names = (shape.edge_name(*edge) for edge in shape.all_edges())
    edges: dict[str, Any] = {name: {"score": 0.0, "in_graph": False} for name in names}
    for name in kept:
        edges[name]["in_graph"] = True
    entries, check = (edges, shape.edge) if graph.scores_edges else (nodes, shape.node)
    for name, score in graph.scores.items():
        check(name)
        entries[name]["score"] = score
    for name in graph.always:
        nodes[name]["score"] = math.nan
    return {
        "cfg": describe_shape(shape, graph.d_model),
        "nodes": nodes,
        "edges": edges,
        **({"listed": _lists(graph)} if graph.marks_circuit and set(graph.edges or ()) != set(kept) else {}),
        **_in_both_formats(graph),
    }


FORMATS = {"circuitkit": as_data, "eap-ig": _eap_ig}
