"""A model with the examples that it is scored on."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.names import places_of
from circuitkit.circuits.positions import EVERYWHERE, Place, Position, Span, Where
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, shown
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.interventions.intervention import Options
from circuitkit.metrics.spec import BUILT_IN
from circuitkit.prompts.columns import ROLES, names_for
from circuitkit.prompts.donors import with_donors
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.marks import unseen
from circuitkit.prompts.table import as_text, as_typed, places
from circuitkit.store.schemas import BLOCK
from circuitkit.study.keys import Keys, RowFacts, example_key, examples_key
from circuitkit.study.means import MeanPrompts, for_means, plan_means
from circuitkit.study.models import Model
from circuitkit.study.request import Request
from circuitkit.study.schema import MeanSet
from circuitkit.study.tasks import Task, Warn
from circuitkit.study.unscored import check_position, unscored_prompts

MOST_DOUBTS, SPELLING_METRIC = 128, BUILT_IN["answer_logprob"]


class Doubt(NamedTuple):
    row: int
    space_added: bool
    examples: dict[str, Example]  # by key: the clean prompt with the spelling that is scored, then the other


@dataclass(frozen=True, eq=False)
class Setting:
    model: Model
    task: Task
    encoder: Encoder = field(repr=False)
    examples: list[Example] = field(repr=False)
    interventions: list[str]
    means: MeanPrompts | None
    seed: int
    draws: int
    unscored: Sequence[Example] = field(default=(), repr=False)  # that constants are trained on
    whole: "Setting | None" = field(default=None, repr=False)  # if it has only some of that one's examples
    _checked: set[Place] = field(default_factory=set, repr=False)
    _blocks: dict[str, list[list[Example]]] = field(default_factory=dict, repr=False)
    _samples: dict[frozenset[int], "Setting"] = field(default_factory=dict, repr=False)

    @cached_property
    def keys(self) -> Keys:
        model, groups, rows = self.model, self.means.groups if self.means else {}, []
        for e in self.examples:
            anchors = {name: e.index(Position(name)) for name in ("", "end", *e.positions)}
            rows.append(
                RowFacts(
                    e.row,
                    example_key(model, self.task.metric, e),
                    e.aligned,
                    e.group,
                    groups.get(e.group, ""),
                    anchors,
                )
            )
        means = digest(ENGINE_VERSION, model.key, self.means.key) if self.means else None
        return Keys(
            examples_key(model, self.task, self.examples),
            means,
            model.entry.process_weights,
            rows,
            self.seed,
            self.draws,
            digest([(prompt.clean, sorted(prompt.positions.items())) for prompt in self.unscored]),
        )

    def constants_file(self, circuit: Circuit, intervention: str) -> str:
        """The key of what is trained for a circuit."""
        return digest(
            ENGINE_VERSION, self.model.key, INTERVENTIONS[intervention].key(self.keys.options), circuit.key
        )

    def n_seen(self, marks: Collection[str]) -> int:
        """How many of its examples a graph with these marks was found on."""
        return len(self.examples) - len(unseen(self.encoder, (e.row for e in self.examples), marks))

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The first rows whose correct answer might have been meant with a space, or without."""
        found = []
        for example in self.examples:
            spelling = self.encoder.spellings.get(example.row)
            if not spelling or not spelling.other or spelling.other == spelling.tokens:
                continue
            both = [
                Example(example.clean, example.clean, x, whole=True)
                for x in (spelling.tokens, spelling.other)
            ]
            if all(
                len(spelled.clean) + len(spelled.correct) <= self.model.card.tokens.context
                for spelled in both
            ):
                keyed = {example_key(self.model, SPELLING_METRIC, spelled): spelled for spelled in both}
                found.append(Doubt(example.row, spelling.space_added, keyed))
            if len(found) == MOST_DOUBTS:
                break
        return found

    @property
    def positional(self) -> bool:
        return any(INTERVENTIONS[name].positional for name in self.interventions)

    @property
    def means_file(self) -> str:
        """The key of its mean activations, which are by position only if an intervention needs that."""
        assert self.keys.means
        return self.keys.means if self.positional else digest(self.keys.means, "without positions")

    def blocks(self, intervention: str) -> list[list[Example]]:
        """The examples that an intervention scores, with like ones together."""
        if intervention not in self._blocks:
            how = INTERVENTIONS[intervention]
            prepared = how.prepare(self.examples, self.seed)
            scored = [example for example in prepared if example.aligned or not how.paired]
            scored.sort(key=lambda example: (len(example.clean), example.clean))
            self._blocks[intervention] = [scored[i : i + BLOCK] for i in range(0, len(scored), BLOCK)]
        return self._blocks[intervention]

    def rows(self, intervention: str) -> list[int]:
        """Those that an intervention scores, in order."""
        return sorted(example.row for block in self.blocks(intervention) for example in block)

    def n_examples(self, intervention: str) -> int:
        return sum(map(len, self.blocks(intervention)))

    def fewer(self, intervention: str, n_examples: int) -> "Setting":
        """With a seeded sample of the examples that an intervention scores, and the same means."""
        rows = self.rows(intervention)
        if n_examples >= len(rows):
            return self
        chosen = frozenset(random.Random(self.seed).sample(rows, n_examples))
        if chosen not in self._samples:
            examples = [example for example in self.examples if example.row in chosen]
            self._samples[chosen] = replace(self, examples=examples, whole=self, _blocks={}, _samples={})
        return self._samples[chosen]

    def causes(self, circuit: Circuit, intervention: str) -> dict[str, str]:
        """A hash of each input of a score, from which `diff` says why it changed."""
        how, causes = INTERVENTIONS[intervention], dict(self._causes)
        usual = Options(process_weights=True, means=None, groups=(), seed=0)
        if how.key(usual) != how.key(usual._replace(process_weights=self.model.entry.process_weights)):
            causes["model"] += "u"
        if not how.uses_mean_set:
            causes["mean"] = causes["groups"] = ""
        elif how.donors:
            causes["mean"] = digest(causes["mean"], self.seed, self.draws)[:12]
        if how.trained:
            causes["mean"] = digest(how.key(self.keys.options))[:12]
        named = (position for position in sorted(circuit.anchors) if position.name not in ("", "end"))
        positions = "".join(self.keys.position(position)[:4] for position in named)
        return causes | {"positions": positions, "circuit": circuit.key[:12]}

    @cached_property
    def _causes(self) -> dict[str, str]:
        """By text, so that another tokenizer is the model's doing alone. `tokens` is for what is left."""
        entry, metric = self.model.entry, self.task.metric
        named = {name for role in ROLES for name in names_for(role, self.task.entry.columns)}
        known = [column for column in sorted(self.encoder.table.columns) if column in named]  # read or not
        columns = [self.encoder.roles["clean"], self.encoder.roles["corrupt"], *known]
        prompts = [(e.row, *map(self.encoder.table.rows[e.row].cells.get, columns)) for e in self.examples]
        inputs = {
            "model": [self.model.key, entry.prepend_bos, bool(entry.chat)],
            "template": self.encoder.wrapping(self.examples[0].row),
            "prompts": [prompts, self.task.entry.literal_answers, self.task.entry.columns],
            "tokens": [(e.clean, e.corrupt, e.correct, e.incorrect, e.counterparts) for e in self.examples],
            "metric": [metric.definition, metric.lower_is_better],
            "mean": self.means and self.means.texts,
            "groups": [(example.group, example.from_end) for example in self.examples],
        }
        return {name: digest(part)[:12] for name, part in inputs.items()}

    @cached_property
    def named_positions(self) -> dict[str, Position]:
        """The task's and `end`, as its columns spell them, in the order in which they come on average."""
        columns = [role for role in self.encoder.roles if role.startswith("pos_") and role != "pos_end"]
        named = {as_typed(role)[4:]: Position(role[4:]) for role in columns} | {"end": Position("end")}
        self.check_positions(set(named.values()))
        return dict(sorted(named.items(), key=lambda item: sum(e.index(item[1]) for e in self.examples)))

    @cached_property
    def token_positions(self) -> dict[str, Position]:
        """Every token after BOS, if the prompts have one length."""
        lengths = {len(example.clean) - example.start for example in self.examples}
        return {str(index): Position("", index) for index in range(lengths.pop() if len(lengths) == 1 else 0)}

    def check_positions(self, places: Collection[Place]) -> None:
        for place in sorted(set(places) - self._checked):
            for example in self.examples:
                for anchor in place.anchors:
                    self._check(example, anchor, in_range=isinstance(place, Span))
                if not example.has(place):
                    first, last = (example.index(end) - example.start for end in place.anchors[:2])
                    raise InputError(
                        f"{self.encoder.table.source}, {self.encoder.table.rows[example.row].place}: the "
                        f"range `{place}` runs from token {first} to {last}, which is backwards or outside "
                        "the prompt. Correct it; indices leave BOS out."
                    )
            check_position(self.unscored, place)
            self._checked.add(place)

    def n_tokens(self, circuit: Circuit) -> float:
        """How many tokens after BOS its edges, or its nodes and units, are kept at in all, on average."""
        if circuit.edges is None:
            counts = Counter(places_of(circuit.placed_names).values())
        else:
            counts = Counter(circuit.edge_places.get(edge, EVERYWHERE) for edge in circuit.edge_list())

        def covered(example: Example, where: Where) -> int:
            listed = len({index for place in where.positions for index in example.indices(place)})
            return len(example.clean) - example.start - listed if where.inverted else listed

        return fmean(
            sum(n * covered(example, where) for where, n in counts.items()) for example in self.examples
        )

    def _check(self, example: Example, position: Position, in_range: bool) -> None:
        table, name = self.encoder.table, position.name
        place, length = f"{table.source}, {table.rows[example.row].place}", len(example.clean) - example.start
        if name not in ("", "end") and name not in example.positions:
            if (column := self.encoder.roles.get(f"pos_{name}")) is None:
                known = [role[4:] for role in self.encoder.roles if role.startswith("pos_")]
                raise InputError(
                    f"the position `{name}` is unknown: {table.source} has no column `pos_{name}`. Add it, "
                    f"or use a token index or one of: {', '.join(['end', *known])}."
                )
            cell = table.rows[example.row].cells.get(column, "")
            raise InputError(f"{place}: `{column}` is {shown(cell)}. Give a token index, counting from 0.")
        if name == "end" and example.positions.get("end", length - 1) != length - 1:
            raise InputError(
                f"{place}: `end` is given as {example.positions['end']}, but with this model's tokenizer the "
                f"last token is {length - 1}. Correct the positions, which count from 0 and leave BOS out."
            )
        if not (in_range or example.has(position)):
            raise InputError(
                f"{place}: the position `{position}` is token {example.index(position) - example.start}, and "
                f"the prompt has tokens 0 to {length - 1}. Correct the position; indices leave BOS out."
            )

    @cached_property
    def texts(self) -> list[dict[str, object]]:
        """The rows of the `prompts` view."""
        texts: list[dict[str, object]] = []
        for example in self.examples:
            cells = {name: as_text(cell) for name, cell in self.encoder.table.rows[example.row].cells.items()}
            roles = ("clean", "corrupt", "correct", "incorrect")
            named = {role: cells.get(self.encoder.roles.get(role, "")) for role in roles}
            prompts = (self.encoder.roles["clean"], self.encoder.roles["corrupt"])
            others = [(name, cell) for name, cell in cells.items() if name not in prompts]
            texts.append({"example": example.row, **named, "columns": others})
        return texts

    @cached_property
    def texts_key(self) -> str:
        return digest(self.texts)


def make_setting(
    request: Request, model: Model, task: Task, encoder: Encoder, rows: Sequence[int], warn: Warn
) -> Setting:
    interventions = [INTERVENTIONS[name] for name in dict.fromkeys(request.study.interventions)]
    examples, means = encoder.examples(rows), None
    for how in interventions:
        if how.paired:
            aligned(how.prepare(examples, request.study.seed), encoder, how.name)
    if any(how.uses_mean_set for how in interventions):
        examples = for_means(examples, encoder.table, request.study.mean)
        means = plan_means(request, task, encoder, examples, warn)
        if any(how.donors for how in interventions):
            examples = with_donors(examples, means.prompts, request.study.mean.draws, request.study.seed)
            _check_donors(examples, encoder, request.study.mean)
    for how in [how for how in interventions if how.positional]:
        assert means
        if why := means.replaces_nothing(examples, encoder, how.name):
            if len(interventions) == 1 or (
                "interventions" in request.study.model_fields_set and not request.chosen
            ):
                raise InputError(f"{why} Use more examples, larger groups or `mean: {{over: corrupt}}`.")
            warn(f"{why} It is left out.")
            interventions.remove(how)
    names = [how.name for how in interventions]
    trains, study = any(how.trained for how in interventions), request.study
    unscored = unscored_prompts(request, model, task, encoder, examples, warn) if trains else ()
    return Setting(model, task, encoder, examples, names, means, study.seed, study.mean.draws, unscored)


def _check_donors(examples: Sequence[Example], encoder: Encoder, mean: MeanSet) -> None:
    if alone := [encoder.table.rows[example.row] for example in examples if not example.donors]:
        raise InputError(
            f"{encoder.table.source}, {places(alone)}: resample has no donor, since no other prompt of the "
            f"mean set{' and group' * bool(mean.group_by)} has that token length. Add one, or set "
            "`mean.path`."
        )


def aligned(examples: Sequence[Example], encoder: Encoder, user: str) -> list[Example]:
    """The pairs of equal token length or with counterparts, which is all that `user` can work on."""
    for example in (example for example in examples if not example.aligned):
        encoder.notice(
            "differ in token length, so patching, discovery and verdicts leave them out; `task.align: "
            "true` pairs them up",
            encoder.table.rows[example.row],
        )
    if not (equal := [example for example in examples if example.aligned]):
        first = examples[0]
        raise InputError(
            f"{encoder.table.source}: no pair has a clean and a corrupt prompt of equal token length "
            f"({encoder.table.rows[first.row].place} has {len(first.clean)} and {len(first.corrupt)} "
            "tokens), and "
            f"{user} needs that. Set `task.align: true`, reword the pairs, or ask only for ablations."
        )
    return equal
