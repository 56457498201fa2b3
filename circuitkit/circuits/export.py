"""Writing a graph as our JSON or as EAP-IG's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from circuitkit.circuits.circuit import empty
from circuitkit.circuits.formats import describe_shape
from circuitkit.circuits.graph import Graph
from circuitkit.errors import InputError, choices
from circuitkit.files import write_text
from circuitkit.models.card import describe
from circuitkit.models.locate import locate


def write_graph(graph: Graph, path: Path, format: str, model: str | None) -> None:
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}. {choices(format, FORMATS)}")
    if model is not None:
        card = describe(locate(model, None, Path()))
        if graph.marks_circuit or graph.shape:
            (graph if graph.marks_circuit else graph.top_n(0)).fit(card.shape, card.d_model)
        graph = replace(graph, shape=card.shape, d_model=card.d_model)
    write_text(path, json.dumps(FORMATS[format](graph), indent=1) + "\n")


def _ours(graph: Graph) -> dict[str, Any]:
    lists = {"nodes": graph.nodes, "edges": graph.edges, "removed": graph.removed}
    data: dict[str, Any] = {key: sorted(names) for key, names in lists.items() if names is not None}
    if graph.shape and graph.d_model:
        data["model"] = describe_shape(graph.shape, graph.d_model)
    if graph.scores:
        data["scores"] = dict(graph.scores)
    return data


def _eap_ig(graph: Graph) -> dict[str, Any]:
    shape = graph.shape
    if not (shape and graph.d_model):
        raise InputError(
            "EAP-IG's format lists the model's whole graph, and this circuit does not say which model it is "
            'for. Name it: `--model gpt2`, or `to_json(path, format="eap-ig", model="gpt2")`.'
        )
    circuit = graph.fit(shape, graph.d_model) if graph.marks_circuit else empty(shape)
    if circuit.places:
        raise InputError("EAP-IG's format has no positions. Remove each `@position`, or export our JSON.")
    kept = circuit.edge_names()
    live = {"logits", *(edge.partition("->")[0] for edge in kept)}
    nodes: dict[str, Any] = {name: {"in_graph": name in live} for name in shape.node_names}
    names = (shape.edge_name(*edge) for edge in shape.all_edges())
    edges: dict[str, Any] = {name: {"score": 0.0, "in_graph": False} for name in names}
    for name in kept:
        edges[name]["in_graph"] = True
    scored, check = (edges, shape.edge) if graph.scores_edges else (nodes, shape.node)
    for name, score in graph.scores.items():
        check(name)
        scored[name]["score"] = score
    return {"cfg": describe_shape(shape, graph.d_model), "nodes": nodes, "edges": edges}


FORMATS = {"circuitkit": _ours, "eap-ig": _eap_ig}
