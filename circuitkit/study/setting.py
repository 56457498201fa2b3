"""A model with the examples that it is scored on."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.names import places_of
from circuitkit.circuits.positions import EVERYWHERE, Place, Position, Span, Where
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, shown
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.interventions.intervention import Options
from circuitkit.prompts.columns import ROLES, names_for
from circuitkit.prompts.donors import with_donors
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.marks import unseen
from circuitkit.prompts.named_positions import DIFF
from circuitkit.prompts.table import as_text, as_typed, places
from circuitkit.store.schemas import BLOCK
from circuitkit.study.keys import Keys, RowFacts, example_key, examples_key
from circuitkit.study.means import MeanPrompts, plan_means, with_groups
from circuitkit.study.models import Model
from circuitkit.study.request import Request
from circuitkit.study.schema import MeanSet
from circuitkit.study.tasks import Task, Warn
from circuitkit.study.unscored import check_position, unscored_prompts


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
        computed = {DIFF} if self.encoder.gives_diff else set()
        unscored = [
            (prompt.clean, sorted(x for x in prompt.positions.items() if x[0] not in computed))
            for prompt in self.unscored
        ]
        return Keys(
            examples_key(model, self.task, self.examples),
            means,
            model.entry.process_weights,
            rows,
            self.seed,
            self.draws,
            digest(unscored),
            from_end=bool(self.means and self.means.from_end),
            unscored_diffs=digest([prompt.positions.get(DIFF) for prompt in self.unscored])
            if computed
            else None,
        )

    def constants_file(self, circuit: Circuit, intervention: str) -> str:
        """The key of what is trained for a circuit."""
        options, positions = (
            INTERVENTIONS[intervention].key(self.keys.options),
            self.keys.trained_positions(circuit),
        )
        return digest(ENGINE_VERSION, self.model.key, options, circuit.key, *positions)

    def n_seen(self, marks: Collection[str]) -> int:
        """How many of its examples a graph with these marks was found on."""
        return len(self.examples) - len(unseen(self.encoder, (e.row for e in self.examples), marks))

    @property
    def positional(self) -> bool:
        return any(INTERVENTIONS[name].positional for name in self.interventions)

    @property
    def means_file(self) -> str:
        """The key of its mean activations, which are by position only if an intervention needs that."""
        assert self.keys.means
        if not self.positional:
            return digest(self.keys.means, "without positions")
        return digest(self.keys.means, "from the end") if self.keys.from_end else self.keys.means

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

    def first_copies(self, rows: Sequence[int]) -> list[int]:
        """For each of these rows, the first that is identical to it. A sample's are those of the whole."""
        numbers = (self.whole or self)._first_copies
        return [numbers[row] for row in rows]

    @property
    def has_copies(self) -> bool:
        return any(row != first for row, first in self._first_copies.items())

    @cached_property
    def _first_copies(self) -> dict[int, int]:
        firsts: dict[str, int] = {}
        return {row.number: firsts.setdefault(row.key, row.number) for row in self.keys.rows}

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
        elif how.positional and self.keys.from_end:
            causes["groups"] = self._groups_from_end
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
            "groups": [(example.group, False) for example in self.examples],
        }
        return {name: digest(part)[:12] for name, part in inputs.items()}

    @cached_property
    def _groups_from_end(self) -> str:
        return digest([(example.group, True) for example in self.examples])[:12]

    @cached_property
    def named_positions(self) -> dict[str, Position]:
        """The task's own or else `diff`, and `end`, by their typed names, in their average order."""
        columns = [role for role in self.encoder.roles if role.startswith("pos_") and role != "pos_end"]
        named = {as_typed(role)[4:]: Position(role[4:]) for role in columns} | {"end": Position("end")}
        if self.encoder.gives_diff and all(DIFF in example.positions for example in self.examples):
            named = {DIFF: Position(DIFF)} | named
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
            raise InputError(self._why_unknown(name, example.row))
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

    def _why_unknown(self, name: str, number: int) -> str:
        encoder, table = self.encoder, self.encoder.table
        place = f"{table.source}, {table.rows[number].place}"
        if fault := encoder.position_faults.get((number, name)):
            return f"{place}: {fault}"
        if column := encoder.position_columns.get(name):
            cell = table.rows[number].cells.get(column, "")
            return f"{place}: `{column}` is {shown(cell)}, past the prompt's end. Count tokens from 0."
        if name == DIFF and encoder.gives_diff:
            return f"{place}: the two prompts are the same, so the row has no position `{DIFF}`. Remove it."
        known = ["end", *encoder.position_columns, *[DIFF] * encoder.gives_diff]
        return (
            f"the position `{name}` is unknown: {table.source} has no column `pos_{name}`. Add it, "
            f"or use a token index or one of: {', '.join(dict.fromkeys(known))}."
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
        examples = with_groups(examples, encoder.table, request.study.mean)
        means = plan_means(request, task, encoder, examples, warn)
        examples = [replace(example, from_end=means.from_end) for example in examples]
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
            "differ in token length, so with `task.align: false` patching, discovery and verdicts leave "
            "them out",
            encoder.table.rows[example.row],
        )
    if not (equal := [example for example in examples if example.aligned]):
        first = examples[0]
        raise InputError(
            f"{encoder.table.source}: no pair has a clean and a corrupt prompt of equal token length "
            f"({encoder.table.rows[first.row].place} has {len(first.clean)} and {len(first.corrupt)} "
            "tokens), and "
            f"{user} needs that. Remove `task.align: false`, reword the pairs, or ask only for ablations."
        )
    return equal
