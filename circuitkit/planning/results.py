"""The results that a study wants: its circuits' own, and those of their controls, knockouts and curves."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circuitkit.circuits import derived
from circuitkit.circuits.circuit import Circuit, empty, full, of_edges, of_nodes
from circuitkit.circuits.graph import Graph, edge_list_size
from circuitkit.circuits.positions import EVERYWHERE
from circuitkit.circuits.shape import members
from circuitkit.planning.circuits import curve_points
from circuitkit.planning.setting import Setting
from circuitkit.study.schema import Study


@dataclass(frozen=True, eq=False)
class Candidate:
    """A named circuit, fitted to a setting."""

    setting: Setting
    name: str
    circuit: Circuit
    listed: tuple[int, int]  # nodes and edges before pruning
    scored: Graph | None = field(repr=False)  # kept only for curves
    found: str | None = None  # how and where, if the study discovered it


class Variant(NamedTuple):
    role: str  # circuit, control, knockout or curve
    circuit: Circuit
    name: str | None = None
    share: float | None = None  # of the scored graph, on a curve
    n_selected: int | None = None


class Wanted(NamedTuple):
    candidate: Candidate
    variant: Variant
    intervention: str
    key: str


def fit(setting: Setting, name: str, graph: Graph, curves: bool, found: str | None = None) -> Candidate:
    card = setting.model.card
    circuit = graph.fit(card.shape, card.d_model)
    setting.check_positions(circuit)
    listed = circuit.n_nodes, circuit.n_edges
    if graph.edges is not None:
        listed = graph.unpruned or edge_list_size(graph.edges)
    if curves:
        for scored in graph.scores:
            (card.shape.edge if graph.scores_edges else card.shape.node)(scored)
    return Candidate(setting, name, circuit, listed, graph if curves and graph.scores else None, found)


def wanted_results(study: Study, candidates: list[Candidate]) -> list[Wanted]:
    wanted = []
    for candidate in candidates:
        for variant in _variants(study, candidate):
            circuit_key = variant.circuit.key()
            for intervention in dict.fromkeys(study.interventions):
                key = candidate.setting.result_key(variant.circuit, circuit_key, intervention)
                wanted.append(Wanted(candidate, variant, intervention, key))
    return wanted


def _variants(study: Study, candidate: Candidate) -> Iterator[Variant]:
    circuit, shape = candidate.circuit, candidate.circuit.shape
    yield Variant("circuit", circuit)
    if study.controls:
        yield Variant("control", empty(shape), "empty")
        yield Variant("control", full(shape), "full")
        for number in range(study.controls.random):
            rng = random.Random(f"{study.seed} {circuit.key()} {number}")
            yield Variant("control", derived.random_like(circuit, rng), f"random-{number}")
    if study.knockouts:
        for node in members(circuit.nodes):
            yield Variant("knockout", derived.without(circuit, node), shape.node_names[node])
        yield Variant("knockout", derived.complement(circuit), "complement")
    if candidate.scored:
        yield Variant("curve", empty(shape), "empty")
        for ranking, share, names in curve_points(candidate.scored):
            if candidate.scored.scores_edges:
                point = of_edges(shape, map(shape.edge, names))
            else:
                point = of_nodes(shape, dict.fromkeys(map(shape.node, names), EVERYWHERE))
            yield Variant("curve", point, ranking, share, len(names))


def manifest_rows(study: Study, wanted: list[Wanted]) -> Iterator[dict[str, Any]]:
    """What ties a run's names to stored results. `store.schemas.MANIFESTS` lists the columns."""
    for number, (candidate, variant, intervention, key) in enumerate(wanted):
        setting, circuit, own = candidate.setting, variant.circuit, variant.role == "circuit"
        yield {
            "position": number,
            "model": setting.model.label,
            "task": setting.task.label,
            "circuit": candidate.name,
            "intervention": intervention,
            "role": variant.role,
            "variant": variant.name,
            "share": variant.share,
            "key": key,
            "prompts": setting.texts_key,
            "n_examples": sum(map(len, setting.blocks(intervention))),
            "metric": setting.task.metric.name,
            "lower_is_better": setting.task.metric.lower_is_better,
            "degenerate_below": study.degenerate_below,
            "mean_set": setting.means.description if setting.means and intervention[:4] == "mean" else None,
            "kind": circuit.kind,
            "n_nodes": circuit.n_nodes,
            "n_edges": circuit.n_edges,
            "n_nodes_listed": candidate.listed[0] if own else None,
            "n_edges_listed": candidate.listed[1] if own else variant.n_selected,
            "nodes": circuit.placed_names if own else None,
            "found": candidate.found,
        }
