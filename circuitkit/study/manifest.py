"""The rows of a run's manifest, which tie the names of its results to their keys."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import EVERY_LAYER
from circuitkit.circuits.shape import Kind, members
from circuitkit.facts import Facts
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.store.score_facts import CircuitFacts
from circuitkit.study.attribution_graphs import own_examples
from circuitkit.study.coverage import coverage
from circuitkit.study.defaults import of_circuit, of_setting
from circuitkit.study.input_hashes import input_hashes
from circuitkit.study.schema import Study
from circuitkit.study.texts import circuit_texts, own_texts
from circuitkit.study.wanted import WantedResult


@lru_cache(maxsize=64)
def found_on_key(marks: frozenset[str]) -> str | None:
    """Return the key of the file that keeps these marks."""
    return digest("found on", sorted(marks)) if marks else None


def manifest_rows(study: Study, wanted: Sequence[WantedResult]) -> Iterator[dict[str, Any]]:
    """Yield a row for each result, with the columns that `store/schemas.py` lists."""
    describer = _CircuitDescriber(study, wanted)
    for result in wanted:
        variant = result.variant
        records = describer.facts(result) if variant.role == "circuit" else [variant.facts or Facts()]
        yield {
            "model": result.setting.model.label,
            "task": result.candidate.setting.task.label,
            "circuit": result.candidate.name or None,
            "intervention": result.intervention,
            "role": variant.role,
            "variant": variant.name,
            **(_scored_columns(study, result) if variant.circuit else {}),
            "tags": {name: tag for record in records for name, tag in record.as_tags().items()},
        }


def _scored_columns(study: Study, result: WantedResult) -> dict[str, Any]:
    setting, circuit, how = result.setting, result.circuit, INTERVENTIONS[result.intervention]
    listed: tuple[int | None, int | None] = None, result.variant.n_selected
    if result.variant.role == "circuit":
        listed = (circuit.n_parts, circuit.n_edges) if circuit.as_listed else result.candidate.listed
    return {
        "key": result.key,
        "prompts": (setting.whole or setting).texts_key,
        "n_examples": setting.n_examples(result.intervention),
        "metric": setting.task.metric.name,
        "lower_is_better": setting.task.metric.lower_is_better,
        "degenerate_below": study.degenerate_below if _has_f(result) else None,
        "mean_set": setting.means.described(how.positional) if setting.means and how.uses_mean_set else None,
        "kind": circuit.kind,
        "n_nodes": circuit.n_parts,
        "n_edges": circuit.n_edges,
        "n_nodes_listed": listed[0],
        "n_edges_listed": listed[1],
        "found": result.candidate.found,
    }


def _has_f(result: WantedResult) -> bool:
    return result.setting.task.has_pairs and result.variant.role != "side_effects"


class _CircuitDescriber:
    """It describes the study's own circuits, and works out once what those of a setting share."""

    def __init__(self, study: Study, wanted: Sequence[WantedResult]) -> None:
        self._study, self._coverage, self._hashes = study, cache(coverage), cache(input_hashes)
        self._own_texts = cache(own_texts)
        self._defaults = cache(lambda setting, name: list(of_setting(study, setting, name)))
        self._empties = {(x.setting, x.intervention): x.key for x in wanted if x.variant.role == "empty"}
        self._backgrounds = {
            (x.candidate, x.intervention): x.key for x in wanted if x.variant.role == "background"
        }

    def facts(self, result: WantedResult) -> list[Facts]:
        setting, name = result.setting, result.intervention
        return [
            self._circuit_facts(result),
            self._hashes(setting, name).with_circuit(setting, result.circuit),
            self._coverage(setting, name, result.candidate.graph.found_on),
            result.candidate.screened.get(name, Facts()),
        ]

    def _circuit_facts(self, result: WantedResult) -> CircuitFacts:
        candidate, setting, name, circuit = (
            result.candidate,
            result.setting,
            result.intervention,
            result.circuit,
        )
        graph, units, background = candidate.graph, circuit.units, self._backgrounds.get((candidate, name))
        sites = units.space.dictionary_sites if units else ()
        defaults = [
            *self._defaults(setting, name),
            *of_circuit(self._study, setting, graph, candidate.is_discovered),
        ]
        return CircuitFacts(
            empty=self._empties.get((setting, name)),
            background=background,
            n_background=candidate.claim.n_background if background else None,
            background_names=" ".join(sorted(graph.background)) or None,
            base=candidate.base,
            found_on=found_on_key(graph.found_on),
            listed=_listing(result),
            node_groups={group: sorted(nodes) for group, nodes in graph.groups.items()} or None,
            mlps=_mlps(result),
            n_tokens=round(setting.positions.n_tokens(circuit), 6) if circuit.positions else None,
            level=units.level if units else None,
            n_possible=len(candidate.claim.possible) if units else None,
            dictionaries=" ".join(f"{x.name}={x.dictionary.identity}" for x in sites if x.dictionary) or None,
            defaults=" and ".join(defaults),
            directions=graph.directions and graph.directions.identity,
            texts=circuit_texts(setting, circuit, name).key if setting.task.metric.decoding else None,
            clean_texts=self._own_texts(setting).key if setting.task.metric.decoding else None,
            labels={x: graph.labels[x] for x in _best_first(graph) if x in graph.labels} or None,
            traced=graph.traced.as_data() if graph.traced else None,
            own_examples=own_examples(graph, setting) if graph.traced else None,
        )


def _best_first(graph: Graph) -> list[str]:
    """Return the units that a graph with labels lists, without their positions."""
    names = (
        sorted(graph.nodes or (), key=lambda name: (-abs(graph.scores.get(name, 0)), name))
        if graph.labels
        else []
    )
    return [name.partition("@")[0] for name in names]


def _mlps(result: WantedResult) -> str | None:
    """Say what a reader must know of its MLPs. A splice changes only what is listed, and leaves them
    running.
    """
    circuit, shape = result.circuit, result.circuit.shape
    if circuit.as_listed or not shape.mlps:
        return None
    if result.candidate.graph.mlps_assumed:
        return "assumed"
    keeps_one = any(shape.nodes[node].kind is Kind.MLP for node in members(circuit.nodes))
    keeps_one |= bool(circuit.units and any(not site.dictionary for site in circuit.units.listed))
    return None if keeps_one or not circuit.n_nodes else "none"


def _is_first_row(result: WantedResult) -> bool:
    first = min(result.setting.interventions, key=lambda name: INTERVENTIONS[name].is_splice)
    return result.variant.role == "circuit" and result.intervention == first


def _listing(result: WantedResult) -> list[str] | None:
    """Return the circuit as a splice takes it, if pruning or a background has changed that list."""
    graph, circuit = result.candidate.graph, result.circuit
    names = graph.nodes if graph.edges is None else graph.edges
    if names is None or not _is_first_row(result):
        return None
    if graph.edges is None:
        is_changed = "input" in names or any(EVERY_LAYER in name for name in names)
    else:
        is_changed = len({name.partition("@")[0] for name in names}) != circuit.n_edges
    return sorted(names) if is_changed or graph.background else None


def names_in(result: WantedResult) -> dict[str, Any]:
    """Return the long columns, which only a circuit's first row has."""
    if not _is_first_row(result):
        return {}
    circuit = result.circuit
    return {"nodes": circuit.placed_names, "edges": None if circuit.edges is None else circuit.edge_names()}
