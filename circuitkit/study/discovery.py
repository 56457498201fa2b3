"""What a `discover` entry asks for: the examples, and the keys of what it finds."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.units import Dictionary, UnitSpace
from circuitkit.discovery.options import CIRCUIT_KEYS, pick_name
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, at
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS, PATCHING
from circuitkit.models.fitting import checked
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.marks import marks_of, unseen
from circuitkit.prompts.table import Table
from circuitkit.study.circuits import GivenCircuit, one_graph
from circuitkit.study.directions import plan_search
from circuitkit.study.keys import examples_key
from circuitkit.study.models import Model
from circuitkit.study.places import places_in
from circuitkit.study.preparing import aligned, make_setting
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, Study
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task, Warn
from circuitkit.training import DirectionSearch
from circuitkit.training.recipes import recipe_for

_PHRASES = {
    "start": " from {}",
    "objective": " of the objective {}",
    "intervention": " under {}",
    "avoid": " avoiding {}",
    "site": " in {}",
    "position": " at the position {}",
    "against": " against {}",
    "rank": " of rank {}",
}


@dataclass(frozen=True, eq=False)
class Discovery:
    entry: CircuitEntry
    model: Model
    task: Task
    encoder: Encoder = field(repr=False)
    catalog: Catalog
    examples: list[Example] = field(repr=False)
    seen: frozenset[str] = field(repr=False)  # the marks of its rows, and of its other circuit's
    scored_on: Setting | None = None
    other: Graph | None = field(default=None, repr=False)  # its `start`, or what it is to `avoid`
    after: "Discovery | None" = None  # or what finds that
    trained_on: Setting | None = field(default=None, repr=False)  # of a mask: its examples and intervention
    direction: DirectionSearch | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        entry = self.entry
        level = "" if entry.found_level == entry.method.levels[0] else f"-{entry.found_level}s"
        return (
            entry.name or f"{entry.discover}{level}{'-positions' * entry.positions}{'-greedy' * entry.greedy}"
        )

    @property
    def dictionaries(self) -> dict[str, Dictionary]:
        return {site.name: site.dictionary for site in self.catalog.sites if site.dictionary}

    @property
    def names(self) -> list[str]:
        """Return the names of the circuits that it selects."""
        return [pick_name(self.name, *pick) for pick in self.entry.picks] or [self.name]

    @cached_property
    def key(self) -> str:
        """Return the key of its scores. The size of the circuit is part of it only for a mask."""
        entry = self.entry
        if search := self.direction:
            metric = self.task.metric
            used = [metric.key, metric.lower_is_better] if search.is_judged_by_metric else None
            return digest(ENGINE_VERSION, self.model.key, entry.discover, search.key, used)
        options = [self._other_key if key in CIRCUIT_KEYS else x for key, x in entry.own_options.items()] or [
            None
        ]
        if setting := self.trained_on:
            replacements = INTERVENTIONS[setting.interventions[0]].key(setting.keys.options)
            options += [replacements, setting.seed, sorted(entry.kept_beside), *entry.mask_sizes]
        method = [entry.discover, *options, entry.finds_nodes, self.task.metric.lower_is_better]
        if (catalog := self.catalog).is_fine:
            anchors = sorted(
                {x for where in catalog.wheres for place in where.positions for x in place.anchors}
            )
            tokens = [[example.index(anchor) for anchor in anchors] for example in self.examples]
            contents = {site: dictionary.identity for site, dictionary in self.dictionaries.items()}
            method += [catalog.level, contents, catalog.places, tokens]
        return digest(examples_key(self.model, self.task, self.examples), method)

    @property
    def curve_key(self) -> str:
        return digest(self.key, "training curve")

    @property
    def _other_key(self) -> object:
        if self.after:
            pick = self.after.entry.picks[self.after.names.index(self.entry.other_circuit or "")]
            return self.after.key, pick, *self.after.selection
        if not self.other:
            return None
        key = self.other.fit(self.model.card.shape, self.model.card.d_model).key
        return (key, sorted(self.other.background)) if self.entry.avoid else key

    @property
    def selection(self) -> list[object]:
        """Return what decides its circuit, for a key. The usual ranking adds nothing to it."""
        selection: list[object] = [self.entry.greedy]
        if not self.entry.absolute:
            selection.append("signed")
        if self.entry.kept_beside:
            selection.append(sorted(self.entry.kept_beside))
        return selection

    def search_key(self, amount: float) -> str:
        return digest(self.key, "search", amount)

    def target_key(self, target: float) -> str:
        return digest(self.key, target, *self.selection)

    def graph_keys(self, study: Study) -> list[str]:
        """Return the key of every file that it leaves."""
        if self.entry.method.schedule:
            return [self.search_key(amount) for _, amount in self.entry.picks]
        curve = [self.curve_key] if self.trained_on else []
        return [self.key, *curve, *map(self.target_key, self.entry.target), *self.folds(study)]

    def folds(self, study: Study) -> dict[str, list[int]]:
        """Return its examples' numbers in disjoint folds for `stability`, by the key of each fold's
        scores.
        """
        if not (study.needs("folds") and self.scored_on and self.entry.picks) or self.entry.method.schedule:
            return {}
        numbers = random.Random(study.seed).sample(range(len(self.examples)), len(self.examples))
        n_folds = min(study.n_stability_runs, len(numbers))
        folds = [sorted(numbers[start::n_folds]) for start in range(n_folds)]
        return {digest(self.key, "fold", fold): fold for fold in folds}

    @property
    def description(self) -> str:
        options = "".join(
            _PHRASES.get(key, f" with {{}} {key}").format(value)
            for key, value in self.entry.own_options.items()
            if value != ""
        )
        first, last, n = self.examples[0].row, self.examples[-1].row, len(self.examples)
        counted = f"{n} {'pairs' if self.task.has_pairs else 'prompts'}"
        rows = (
            f"examples {first} to {last} ({counted})"
            if last - first < n
            else f"{counted} among examples {first} to {last}"
        )
        assert self.scored_on
        return f"found by {self.entry.discover}{options} on {rows}, {scored_where(self.scored_on, self.seen)}"


def scored_where(setting: Setting, marks: frozenset[str]) -> str:
    rows = [example.row for example in setting.examples]
    has_seen_some = len(unseen(setting.encoder, rows, marks)) < len(rows)
    return "scored on examples that include those" if has_seen_some else "scored on other examples"


def in_waves(discoveries: Sequence[Discovery]) -> Iterator[list[Discovery]]:
    """One that needs another's circuit comes in a later wave than it."""
    left = list(discoveries)
    while left:
        yield (ready := [discovery for discovery in left if discovery.after not in left])
        left = [discovery for discovery in left if discovery not in ready]


def plan_entry(
    request: Request,
    entry: CircuitEntry,
    model: Model,
    task: Task,
    encoder: Encoder,
    rows: Sequence[int],
    warn: Warn,
) -> Discovery:
    method, study = entry.method, request.study
    if method.finds_direction:
        search = plan_search(request, entry, model, task, encoder, rows)
        catalog, marks = Catalog(model.card.shape, "node"), marks_of(encoder, rows)
        return Discovery(entry, model, task, encoder, catalog, search.examples, marks, direction=search)
    task.require_answers(f"`{method.name}`")
    task.require_pairs(f"`{method.name}`")
    if method.gradients and not task.metric.differentiable and entry.own_options.get("objective") != "kl":
        raise InputError(f"`{task.metric.name}` has no gradient. Use the method `exact`, or another metric.")
    if why := method.refuses.get(task.metric.name):
        raise InputError(why)
    if method.needs_float32 and model.entry.dtype != "float32":
        raise InputError(
            f"`{method.name}` measures one edge's or node's effect at a time, and {model.entry.dtype}'s "
            "rounding is larger than most of those. Load the model in float32, or use the method `eap-ig`."
        )
    catalog = _catalog(request, entry, model, task, encoder, rows, warn)
    if method.needs_plain_layers and not model.card.has_plain_layers:
        raise InputError(
            f"`{method.name}` has rules only for attention and dense MLPs, and {model.label} has other "
            "layers. Use the method `eap-ig`."
        )
    entry = _with_other_mlps(entry, catalog)
    _check_sizes(entry, model, catalog)
    if not method.trains:
        examples = aligned(encoder.examples(rows), encoder, "discovery")
        return Discovery(entry, model, task, encoder, catalog, examples, marks_of(encoder, rows))

    usual = PATCHING.name if PATCHING.name in study.interventions else study.interventions[0]
    name = entry.intervention or usual
    if INTERVENTIONS[name].steers:
        raise InputError(f"a mask cannot be trained under `{name}`. Give its entry another `intervention`.")
    request = replace(request, study=study.model_copy(update={"interventions": [name]}))
    setting = make_setting(request, model, task, encoder, rows, warn)
    needs_pairs = INTERVENTIONS[name].paired or entry.target
    examples = aligned(setting.examples, encoder, "discovery") if needs_pairs else setting.examples
    steps = entry.steps or recipe_for(entry.mask_sizes).n_steps
    entry = entry.model_copy(update={"intervention": name, "steps": steps})
    return Discovery(
        entry, model, task, encoder, catalog, examples, marks_of(encoder, rows), trained_on=setting
    )


def _catalog(
    request: Request,
    entry: CircuitEntry,
    model: Model,
    task: Task,
    encoder: Encoder,
    rows: Sequence[int],
    warn: Warn,
) -> Catalog:
    card, level, places = model.card, entry.found_level, tuple[str, ...]()
    given = {site: one.starting_at(request.folder) for site, one in entry.given_dictionaries.items()}
    space = UnitSpace.of(card.shape, card.d_mlp, checked(given, model.names, card, warn))
    if level in ("neuron", "expert") and not space.sites_of(level):
        raise InputError(f"{model.label} has no MLPs that are made of {level}s. Use another level.")
    if entry.positions:  # every row has a say, since the circuit is scored on others
        examples = encoder.examples(
            range(len(encoder.table.rows)) if isinstance(task.prompts, Table) else rows
        )
        places = places_in(Setting(model, task, encoder, examples, [], None, request.study.seed, 0))
    return Catalog(card.shape, level, space.sites_of(level), places)


def _with_other_mlps(entry: CircuitEntry, catalog: Catalog) -> CircuitEntry:
    """By default, a search among neurons or experts keeps the MLPs that have none, as it keeps the heads."""
    shape, searched = catalog.shape, {site.layer for site in catalog.sites}
    if catalog.level not in ("neuron", "expert") or "background" in entry.model_fields_set:
        return entry
    others = [
        f"m{layer}" for layer in range(shape.n_layers) if shape.has_mlp(layer) and layer not in searched
    ]
    return entry.model_copy(update={"background": [*entry.kept_beside, *others]}) if others else entry


def _check_sizes(entry: CircuitEntry, model: Model, catalog: Catalog) -> None:
    space = UnitSpace(
        catalog.shape, model.card.d_mlp, tuple(site for site in catalog.sites if site.dictionary)
    )
    nothing = entry.with_background(Graph(nodes=[]) if entry.finds_nodes else Graph(edges=[]))
    background = Background.of(nothing.background, catalog.shape, space=space)
    catalog.circuit([], background)  # it refuses a background of the other kind
    if (size := max([*entry.nodes, *entry.edges], default=0)) > (
        most := int(catalog.outside(background).sum())
    ):
        what = (
            f"{catalog.level}s"
            + " at positions" * entry.positions
            + " outside the background" * bool(entry.kept_beside)
        )
        raise InputError(f"{model.label} has {most:,} {what}, not {size:,}. Ask for fewer.")


def with_other_circuit(
    discovery: Discovery,
    earlier: Sequence[Discovery],
    given: Sequence[GivenCircuit],
    request: Request,
    warn: Warn,
) -> Discovery:
    """`start` or `avoid` names a circuit of the study, or else is a file or a built-in name."""
    entry = discovery.entry
    if (name := entry.other_circuit) is None:
        return discovery
    card, rows = discovery.model.card, {example.row for example in discovery.examples}
    for other in earlier:
        if (
            (other.model, other.task) == (discovery.model, discovery.task)
            and other.entry.picks
            and name in other.names
        ):
            if (
                entry.start
                and entry.held_out
                and not rows.issuperset(example.row for example in other.examples)
            ):
                raise InputError(
                    f"`start: {name}` is found on rows that `{discovery.name}` would be scored on. Give both "
                    "entries the same `n_examples` and `held_out`."
                )
            return replace(discovery, after=other, seen=discovery.seen | other.seen)
    with at(f"`{'start' if entry.start else 'avoid'}: {name}`, which no earlier entry finds"):
        listed = (circuit.graph for circuit in given if circuit.name == name and entry.avoid)
        graph = discovery.model.fitted(next(listed, None) or one_graph(request, name, warn), warn)
        if (circuit := graph.fit(card.shape, card.d_model)).positions and entry.start:
            raise InputError("a search takes whole edges, and no positions. Remove each `@position`.")
        if circuit.units and not discovery.catalog.sites:
            raise InputError(
                "it has neurons, experts or features, and this entry finds none. Use whole nodes."
            )
        if discovery.trained_on:
            discovery.trained_on.positions.check(circuit.positions)
    return replace(discovery, other=graph, seen=discovery.seen | graph.found_on)
