"""The results that a study wants, each with its key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from circuitkit.analyses import ANALYSES
from circuitkit.analyses.additions import MOST_ADDED
from circuitkit.analyses.analysis import Subject, Variant
from circuitkit.audit.subject import Folds
from circuitkit.circuits.background import covered, numbered
from circuitkit.circuits.circuit import Circuit, at_every_token, check_suits, empty
from circuitkit.circuits.claims import ActiveFeatures, AnyClaim, UnitClaim
from circuitkit.circuits.graph import Graph, claim_in, edge_list_size, space_of
from circuitkit.circuits.names import is_unit, places_of
from circuitkit.circuits.positions import Place
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.units import UnitSpace
from circuitkit.errors import at
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.store.score_facts import ScreeningFacts
from circuitkit.study import attribution_graphs
from circuitkit.study.schema import Study
from circuitkit.study.setting import Setting


class Training(NamedTuple):
    """This is how the mask that a circuit was taken from was trained."""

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
    active: ActiveFeatures | None = field(default=None, repr=False)  # that its random rivals are drawn from
    screened: Mapping[str, ScreeningFacts] = field(default_factory=dict, repr=False)  # by intervention

    @property
    def is_stopped(self) -> bool:
        """Say whether screening has left it with a sample. Nothing more is then asked of it."""
        return self.setting.whole is not None

    @cached_property
    def claim(self) -> AnyClaim:
        return claim_in(self.graph, self.circuit, self.active)

    @cached_property
    def spliced(self) -> AnyClaim:
        """Return the claim as a splice takes it."""
        graph, card = self.graph, self.setting.model.card
        circuit = (graph if graph.marks_circuit else graph.top_n(0)).fit(
            card.shape, card.d_model, as_listed=True
        )
        return claim_in(graph, circuit, self.active)

    def under(self, intervention: str) -> Circuit:
        return self.spliced.circuit if INTERVENTIONS[intervention].is_splice else self.circuit

    @property
    def listed(self) -> tuple[int, int]:
        """Count its nodes and edges before pruning."""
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
        """Return the circuit of a result that has a key."""
        assert self.variant.circuit
        return self.variant.circuit

    @property
    def means_file(self) -> str | None:
        """Return the key of the means, or of the trained constants, that it is scored with."""
        how, keys = INTERVENTIONS[self.intervention], self.setting.keys
        if how.trained:
            return keys.constants_file(self.circuit, how.name)
        return keys.means_file(self.setting.positional) if how.means else None


def fit(setting: Setting, name: str, graph: Graph, curves: bool = False) -> Candidate:
    card, graph = setting.model.card, setting.model.fitted(graph)
    check_lengths(graph, setting)
    graph = attribution_graphs.counted_as_in(graph, setting.examples[0])
    circuit = (graph.top_n(0) if curves and not graph.marks_circuit else graph).fit(card.shape, card.d_model)
    setting.positions.check(circuit.positions)
    space = space_of(graph, card.shape)
    numbered(space, (node for nodes in graph.groups.values() for node in nodes))
    if graph.scores and (curves or graph.traced):
        setting.positions.check(_scored_places(graph, space))
    candidate = Candidate(setting, name, circuit, graph)
    for how in (INTERVENTIONS[name] for name in setting.interventions):
        check_suits(candidate.spliced.circuit if how.steers else circuit, how)
    return candidate


def check_lengths(graph: Graph, setting: Setting) -> None:
    """Refuse a prompt that does not have the length of the attribution graph's own."""
    table = setting.encoder.table
    for example in setting.examples if graph.traced else ():
        with at(f"{table.source}, {table.rows[example.row].place}"):
            attribution_graphs.check_length(graph, example)


def _scored_places(graph: Graph, space: UnitSpace) -> set[Place]:
    """It refuses a scored name that the model lacks."""
    if isinstance(graph.scores, ScoreTable):
        return {place for where in graph.scores.catalog.wheres for place in where.positions}
    places = places_of(graph.scores)
    for name in places:
        (space.shape.edge if graph.scores_edges else space.unit if is_unit(name) else space.shape.node)(name)
    return {place for where in places.values() for place in where.positions}


def wanted_results(study: Study, candidate: Candidate) -> Iterator[WantedResult]:
    """Yield the circuit's own results, and its analyses'. What the audit wants depends on values: see
    steps/audit.py.
    """
    setting = candidate.setting
    for is_splice in (False, True):
        if names := [name for name in setting.interventions if INTERVENTIONS[name].is_splice == is_splice]:
            for variant in _variants(study, candidate, candidate.spliced if is_splice else candidate.claim):
                for name in (name for name in names if _is_defined(variant, candidate, name)):
                    yield wanted_result(candidate, variant, name)
    if candidate.graph.traced and not (candidate.base or candidate.is_stopped):
        yield from _of_attribution_graph(candidate)
    if (texts := setting.side_effects) and candidate.graph.marks_circuit:
        for name in texts.interventions:
            circuit = at_every_token(candidate.under(name))
            variant = Variant("side_effects", None, circuit)
            yield WantedResult(candidate, variant, texts, name, texts.keys.result(circuit, name))


def _of_attribution_graph(candidate: Candidate) -> Iterator[WantedResult]:
    """`optimal` is left out, since it would train constants for each of these."""
    names = [name for name in candidate.setting.interventions if not INTERVENTIONS[name].trained]
    for name in names:
        claim = candidate.spliced if INTERVENTIONS[name].is_splice else candidate.claim
        variants = list(attribution_graphs.of_supernodes(candidate.graph, claim))
        if name == attribution_graphs.for_influences(names):
            variants += attribution_graphs.of_influences(candidate.graph, claim)
        yield from (wanted_result(candidate, variant, name) for variant in variants)


def _is_defined(variant: Variant, candidate: Candidate, intervention: str) -> bool:
    """Neither steering nor a direction has anything to say of the whole model, or of the rest of it."""
    is_whole = variant.name in ("empty", "full", "complement") or variant.role == "errors"
    return not (is_whole and (INTERVENTIONS[intervention].steers or candidate.circuit.has_directions))


def _variants(study: Study, candidate: Candidate, claim: AnyClaim) -> Iterator[Variant]:
    graph = candidate.graph
    if graph.marks_circuit:
        yield Variant("circuit", None, claim.circuit)
        if isinstance(claim, UnitClaim) and graph.dictionaries:
            yield from (
                Variant("errors", name, claim.with_errors(name == "with")) for name in ("with", "without")
            )
        if graph.background and not claim.circuit.as_listed:
            yield Variant("background", None, claim.floor)
    for analysis in (ANALYSES[name] for name in study.analyses if not candidate.is_stopped):
        if graph.marks_circuit or analysis.on_scores:
            yield from analysis.derive(Subject(claim, graph, study.seed, study.n_random))


def limits(study: Study, candidate: Candidate) -> Iterator[str]:
    """Say where an analysis cannot try every unit."""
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
    """Yield the empty circuit's results, which are wanted once for each setting.

    Under patching or a splice, the empty circuit's value is a baseline.
    """
    nothing = empty(candidate.circuit.shape)
    for name in candidate.setting.interventions if candidate.setting.task.has_pairs else ():
        if name != PATCHING.name and not INTERVENTIONS[name].is_splice:
            yield wanted_result(candidate, Variant("empty", None, nothing), name)
