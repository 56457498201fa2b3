"""The results that a study wants, and the manifest's rows, which tie their names to their keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circuitkit.circuits.circuit import Circuit, empty
from circuitkit.circuits.graph import Graph, edge_list_size
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.pillars import PILLARS
from circuitkit.pillars.pillar import Subject, Variant
from circuitkit.study.schema import Study
from circuitkit.study.setting import Setting


@dataclass(frozen=True, eq=False)
class Candidate:
    """A named circuit, fitted to a setting."""

    setting: Setting
    name: str
    circuit: Circuit
    graph: Graph = field(repr=False)
    found: str | None = None  # how and where, if the study discovered it

    @property
    def listed(self) -> tuple[int, int]:
        """Its nodes and edges before pruning."""
        if self.graph.edges is None:
            return self.circuit.n_nodes, self.circuit.n_edges
        return self.graph.unpruned or edge_list_size(self.graph.edges)


class Wanted(NamedTuple):
    candidate: Candidate
    variant: Variant
    intervention: str
    key: str

    @property
    def setting(self) -> Setting:
        return self.candidate.setting


def fit(setting: Setting, name: str, graph: Graph, curves: bool, found: str | None = None) -> Candidate:
    card = setting.model.card
    circuit = graph.fit(card.shape, card.d_model)
    setting.check_positions(circuit)
    for scored in graph.scores if curves else ():
        (card.shape.edge if graph.scores_edges else card.shape.node)(scored)
    return Candidate(setting, name, circuit, graph, found)


def wanted_results(study: Study, candidates: list[Candidate]) -> Iterator[Wanted]:
    """An ablation also scores the empty circuit, once for each setting.

    Under patching, that is `y_corrupt`.
    """
    pillars, seen = [pillar for name, pillar in PILLARS.items() if getattr(study, name)], set()
    for one in candidates:
        subject = Subject(
            one.circuit, one.graph, study.seed, study.controls.random if study.controls else None
        )
        variants = [Variant("circuit", None, one.circuit), *(v for p in pillars for v in p.derive(subject))]
        if one.setting not in seen:
            seen.add(one.setting)
            variants.append(Variant("empty", None, empty(one.circuit.shape)))
        for variant in variants:
            for name in one.setting.interventions:
                if variant.role != "empty" or name != PATCHING.name:
                    yield Wanted(one, variant, name, one.setting.keys.result(variant.circuit, name))


def manifest_rows(study: Study, wanted: list[Wanted]) -> Iterator[dict[str, Any]]:
    """`store.schemas` lists the columns. Anything else is a tag."""
    empties = {(one.setting, one.intervention): one.key for one in wanted if one.variant.role == "empty"}
    for one in wanted:
        setting, variant, circuit = one.setting, one.variant, one.variant.circuit
        own, means = variant.role == "circuit", INTERVENTIONS[one.intervention].means and setting.means
        tags = {"empty": empties.get((setting, one.intervention)), "mean": means and means.key} if own else {}
        listed = one.candidate.listed if own else (None, variant.n_selected)
        yield {
            "model": setting.model.label,
            "task": one.candidate.setting.task.label,
            "circuit": one.candidate.name,
            "intervention": one.intervention,
            "role": variant.role,
            "variant": variant.name,
            "key": one.key,
            "prompts": setting.texts_key,
            "n_examples": sum(map(len, setting.blocks(one.intervention))),
            "metric": setting.task.metric.name,
            "lower_is_better": setting.task.metric.lower_is_better,
            "degenerate_below": study.degenerate_below,
            "mean_set": means.description if means else None,
            "kind": circuit.kind,
            "n_nodes": circuit.n_nodes,
            "n_edges": circuit.n_edges,
            "n_nodes_listed": listed[0],
            "n_edges_listed": listed[1],
            "found": one.candidate.found,
            "tags": {
                name: str(tag)
                for name, tag in (tags | {**variant.tags}).items()
                if tag not in (None, "") and tag is not False
            },
        }


def names_in(one: Wanted) -> dict[str, Any]:
    """The long columns, which only a circuit's first row has."""
    if one.variant.role != "circuit" or one.intervention != one.setting.interventions[0]:
        return {}
    circuit = one.candidate.circuit
    return {"nodes": circuit.placed_names, "edges": None if circuit.edges is None else circuit.edge_names()}
