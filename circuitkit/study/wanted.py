"""The results that a study wants, and the manifest's rows, which tie their names to their keys."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from circuitkit.analyses import ANALYSES
from circuitkit.analyses.additions import MOST_ADDED
from circuitkit.analyses.analysis import Subject, Variant
from circuitkit.audit.subject import Folds
from circuitkit.circuits.background import covered, numbered
from circuitkit.circuits.circuit import Circuit, empty
from circuitkit.circuits.claims import AnyClaim, UnitClaim
from circuitkit.circuits.graph import Graph, claim_in, edge_list_size
from circuitkit.circuits.names import is_unit, places_of
from circuitkit.circuits.positions import Place
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.units import UnitSpace
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.study.coverage import coverage
from circuitkit.study.defaults import of_circuit, of_setting
from circuitkit.study.schema import Study
from circuitkit.study.setting import Setting


class Training(NamedTuple):
    """Of the mask that a circuit was taken from."""

    setting: Setting
    objective: str
    steps: list[tuple[int, float]]  # the size and the loss of each
    avoided_name: str | None
    avoided: Graph | None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A named circuit, fitted to a setting. A graph that marks no circuit has only its curves."""

    setting: Setting
    name: str
    circuit: Circuit
    graph: Graph = field(repr=False)
    found: str | None = None  # how and where, if the study discovered it
    is_discovered: bool = False  # by this study
    base: str | None = None  # the circuit that it is an edit of
    folds: Folds = field(default_factory=Folds, repr=False)
    training: Training | None = field(default=None, repr=False)

    @cached_property
    def claim(self) -> AnyClaim:
        return claim_in(self.graph, self.circuit)

    @cached_property
    def spliced(self) -> AnyClaim:
        """As a splice takes it."""
        graph, card = self.graph, self.setting.model.card
        circuit = (graph if graph.marks_circuit else graph.top_n(0)).fit(
            card.shape, card.d_model, as_listed=True
        )
        return claim_in(graph, circuit)

    @property
    def listed(self) -> tuple[int, int]:
        """Its nodes and edges before pruning."""
        graph = self.graph
        if graph.edges is None:
            return self.circuit.n_parts, self.circuit.n_edges
        n_nodes, n_edges = graph.unpruned or edge_list_size(graph.edges)
        if not graph.background:
            return n_nodes, n_edges
        n_claimed = n_edges - len(places_of(covered(graph.background, graph.edges)))
        return max(n_nodes, self.circuit.n_nodes), n_claimed + self.claim.n_background


class WantedResult(NamedTuple):
    candidate: Candidate
    variant: Variant
    setting: Setting
    intervention: str
    key: str  # empty where the variant only states a fact

    @property
    def circuit(self) -> Circuit:
        """Of one that has a key."""
        assert self.variant.circuit
        return self.variant.circuit


def fit(setting: Setting, name: str, graph: Graph, curves: bool = False) -> Candidate:
    card, graph = setting.model.card, setting.model.fitted(graph)
    circuit = (graph.top_n(0) if curves and not graph.marks_circuit else graph).fit(card.shape, card.d_model)
    setting.check_positions(circuit.positions)
    space = UnitSpace.of(card.shape, graph.d_mlp, graph.dictionaries)
    numbered(space, (node for nodes in graph.groups.values() for node in nodes))
    if curves and graph.scores:
        setting.check_positions(_scored_places(graph, space))
    return Candidate(setting, name, circuit, graph)


def _scored_places(graph: Graph, space: UnitSpace) -> set[Place]:
    """It refuses a scored name that the model lacks."""
    if isinstance(graph.scores, ScoreTable):
        return {place for where in graph.scores.catalog.wheres for place in where.positions}
    places = places_of(graph.scores)
    for name in places:
        (space.shape.edge if graph.scores_edges else space.unit if is_unit(name) else space.shape.node)(name)
    return {place for where in places.values() for place in where.positions}


def wanted_results(study: Study, candidate: Candidate) -> Iterator[WantedResult]:
    """Its own, and its analyses'. What the audit wants depends on values: see steps/audit.py."""
    setting = candidate.setting
    for is_splice in (False, True):
        if names := [name for name in setting.interventions if INTERVENTIONS[name].is_splice == is_splice]:
            for variant in _variants(
                study, candidate.graph, candidate.spliced if is_splice else candidate.claim
            ):
                yield from (wanted_result(candidate, variant, name) for name in names)


def _variants(study: Study, graph: Graph, claim: AnyClaim) -> Iterator[Variant]:
    if graph.marks_circuit:
        yield Variant("circuit", None, claim.circuit)
        if isinstance(claim, UnitClaim) and graph.dictionaries:
            yield from (
                Variant("errors", name, claim.with_errors(name == "with")) for name in ("with", "without")
            )
        if graph.background and not claim.circuit.as_listed:
            yield Variant("background", None, claim.floor)
    for analysis in (ANALYSES[name] for name in study.analyses):
        if graph.marks_circuit or analysis.on_scores:
            yield from analysis.derive(Subject(claim, graph, study.seed, study.n_random))


def limits(study: Study, candidate: Candidate) -> Iterator[str]:
    """Where an analysis cannot try every unit."""
    claim, scores = candidate.claim, candidate.graph.scores
    if not (isinstance(claim, UnitClaim) and candidate.graph.marks_circuit):
        return
    if study.knockouts and (n_tried := len(claim.leading(scores))) < len(claim.parts):
        which = "best-scored" if scores else "first"
        yield f"`knockouts` takes the {n_tried} {which} of `{candidate.name}`'s {len(claim.parts):,} parts."
    if study.additions:
        which = f"the {MOST_ADDED} best-scored units that it lacks" if scores else "no unit: it has no scores"
        yield f"To `{candidate.name}`, `additions` adds each head and MLP, and {which}."


def wanted_result(candidate: Candidate, variant: Variant, intervention: str) -> WantedResult:
    key = candidate.setting.keys.result(variant.circuit, intervention) if variant.circuit else ""
    return WantedResult(candidate, variant, candidate.setting, intervention, key)


def no_candidate(setting: Setting) -> Candidate:
    """It has no name, and owns what is about the model and no one circuit."""
    return fit(setting, "", Graph(nodes=[]))


def empty_results(candidate: Candidate) -> Iterator[WantedResult]:
    """Wanted once for each setting. Under patching or a splice, the empty circuit's value is a baseline."""
    nothing = empty(candidate.circuit.shape)
    for name in candidate.setting.interventions:
        if name != PATCHING.name and not INTERVENTIONS[name].is_splice:
            yield wanted_result(candidate, Variant("empty", None, nothing), name)


@lru_cache(maxsize=64)
def found_on_key(marks: frozenset[str]) -> str | None:
    """Of the file that keeps them."""
    return digest("found on", sorted(marks)) if marks else None


def manifest_rows(study: Study, wanted: list[WantedResult]) -> Iterator[dict[str, Any]]:
    """`store.schemas` lists the columns. Anything else is a tag."""
    empties = {
        (result.setting, result.intervention): result.key
        for result in wanted
        if result.variant.role == "empty"
    }
    backgrounds = {
        (result.candidate, result.intervention): result.key
        for result in wanted
        if result.variant.role == "background"
    }
    rows_of = cache(coverage)
    changed_defaults = cache(lambda setting, name: list(of_setting(study, setting, name)))
    for result in wanted:
        candidate, setting, variant = result.candidate, result.setting, result.variant
        how = INTERVENTIONS[result.intervention]
        means = setting.means if how.uses_mean_set else None
        tags, listed, circuit = dict(variant.tags), (None, variant.n_selected), variant.circuit
        row = {
            "model": setting.model.label,
            "task": candidate.setting.task.label,
            "circuit": candidate.name or None,
        }
        row |= {"intervention": result.intervention, "role": variant.role}
        if variant.role == "circuit":
            tags = {"empty": empties.get((setting, result.intervention)), "base": candidate.base}
            tags["found_on"] = found_on_key(candidate.graph.found_on)
            if candidate.graph.background:
                tags["background_names"] = " ".join(sorted(candidate.graph.background))
            if background := backgrounds.get((candidate, result.intervention)):
                tags |= {"background": background, "n_background": candidate.claim.n_background}
            tags["listed"] = _listing(result)
            if groups := candidate.graph.groups:
                tags["node_groups"] = json.dumps({name: sorted(nodes) for name, nodes in groups.items()})
            tags |= setting.causes(own := result.circuit, result.intervention) | _fine_tags(result)
            tags |= rows_of(setting, result.intervention, candidate.graph.found_on) | _mlp_tags(result)
            changed = of_circuit(study, setting, candidate.graph, candidate.is_discovered)
            tags["defaults"] = " and ".join([*changed_defaults(setting, result.intervention), *changed])
            listed = (own.n_parts, own.n_edges) if own.as_listed else candidate.listed  # type: ignore[assignment]
        scored = circuit and {
            "key": result.key,
            "prompts": (setting.whole or setting).texts_key,
            "n_examples": setting.n_examples(result.intervention),
            "metric": setting.task.metric.name,
            "lower_is_better": setting.task.metric.lower_is_better,
            "degenerate_below": study.degenerate_below,
            "mean_set": means.described(how.positional) if means else None,
            "kind": circuit.kind,
            "n_nodes": circuit.n_parts,
            "n_edges": circuit.n_edges,
            "n_nodes_listed": listed[0],
            "n_edges_listed": listed[1],
            "found": candidate.found,
        }
        texts = {name: str(tag) for name, tag in tags.items() if tag is not None}
        yield {**row, "variant": variant.name, **(scored or {}), "tags": texts}


def _mlp_tags(result: WantedResult) -> dict[str, object]:
    """A splice changes only what is listed, so it leaves every MLP running."""
    circuit, shape = result.circuit, result.circuit.shape
    if circuit.as_listed or not shape.mlps:
        return {}
    if result.candidate.graph.mlps_assumed:
        return {"mlps": "assumed"}
    keeps_one = any(circuit.nodes >> shape.mlp(layer) & 1 for layer in range(shape.n_layers))
    return {} if keeps_one or not circuit.n_nodes else {"mlps": "none"}


def _fine_tags(result: WantedResult) -> dict[str, object]:
    """Of a circuit with positions or units."""
    circuit, tags = result.circuit, dict[str, object]()
    if circuit.positions:
        tags["n_tokens"] = round(result.setting.n_tokens(circuit), 6)
    if units := circuit.units:
        sites = units.space.dictionary_sites
        tags |= {"level": units.level, "n_possible": len(result.candidate.claim.possible)}
        tags["dictionaries"] = (
            " ".join(f"{x.name}={x.dictionary.identity}" for x in sites if x.dictionary) or None
        )
    return tags


def _is_first_row(result: WantedResult) -> bool:
    first = min(result.setting.interventions, key=lambda name: INTERVENTIONS[name].is_splice)
    return result.variant.role == "circuit" and result.intervention == first


def _listing(result: WantedResult) -> str | None:
    """Return the circuit as a splice takes it, if pruning or a background has changed that list."""
    graph, circuit = result.candidate.graph, result.circuit
    names = graph.nodes if graph.edges is None else graph.edges
    if names is None or not _is_first_row(result):
        return None
    if graph.edges is None:
        is_changed = "input" in names
    else:
        is_changed = len({name.partition("@")[0] for name in names}) != circuit.n_edges
    return json.dumps(sorted(names)) if is_changed or graph.background else None


def names_in(result: WantedResult) -> dict[str, Any]:
    """The long columns, which only a circuit's first row has."""
    if not _is_first_row(result):
        return {}
    circuit = result.circuit
    return {"nodes": circuit.placed_names, "edges": None if circuit.edges is None else circuit.edge_names()}
