"""A model with the examples that it is scored on, and the cache keys that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import Position
from circuitkit.errors import InputError, shown
from circuitkit.files import digest
from circuitkit.planning.means import MeanPrompts, grouped, plan_means
from circuitkit.planning.models import Model
from circuitkit.planning.tasks import Task, Warn
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.table import as_text
from circuitkit.study.request import Request

# Raise this whenever a change alters any value: it is part of every key.
ENGINE_VERSION = 1
# Results are stored, and resumed after a crash, in blocks of this many examples.
BLOCK = 64


def examples_key(model: Model, task: Task, examples: Sequence[Example]) -> str:
    content = [(e.row, e.clean, e.corrupt, e.correct, e.incorrect) for e in examples]
    return digest(ENGINE_VERSION, model.key, task.metric.key, content)


@dataclass(frozen=True, eq=False)
class Setting:
    model: Model
    task: Task
    encoder: Encoder = field(repr=False)
    examples: list[Example] = field(repr=False)
    means: MeanPrompts | None
    _keys: dict[object, str] = field(default_factory=dict, repr=False)
    _blocks: dict[bool, list[list[Example]]] = field(default_factory=dict, repr=False)

    @cached_property
    def key(self) -> str:
        """Also the key of the baselines."""
        return examples_key(self.model, self.task, self.examples)

    @cached_property
    def means_key(self) -> str:
        assert self.means
        return digest(ENGINE_VERSION, self.model.key, self.means.key)

    def blocks(self, intervention: str) -> list[list[Example]]:
        """The examples that an intervention scores, with like ones together."""
        paired = intervention == "patching"
        if paired not in self._blocks:
            scored = [example for example in self.examples if example.aligned or not paired]
            scored.sort(key=lambda example: (len(example.clean), example.clean))
            self._blocks[paired] = [scored[i : i + BLOCK] for i in range(0, len(scored), BLOCK)]
        return self._blocks[paired]

    def result_key(self, circuit: Circuit, circuit_key: str, intervention: str) -> str:
        positions = [self._position_key(position) for position in sorted(circuit.positions)]
        return digest(self.key, self._intervention_key(intervention), circuit_key, positions)

    def _intervention_key(self, intervention: str) -> str:
        if intervention not in self._keys:
            details: object = self.model.entry.process_weights if intervention == "zero" else None
            if intervention.startswith("mean"):
                details = [self.means_key, [example.group for example in self.examples]]
            self._keys[intervention] = digest(intervention, details)
        return self._keys[intervention]

    def check_positions(self, circuit: Circuit) -> None:
        for position in sorted(circuit.positions):
            self._position_key(position)

    def _position_key(self, position: Position) -> str:
        if position not in self._keys:
            self._keys[position] = digest([self._index(example, position) for example in self.examples])
        return self._keys[position]

    def _index(self, example: Example, position: Position) -> int:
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
        if not example.start <= (index := example.index(position)) < len(example.clean):
            raise InputError(
                f"{place}: the position `{position}` is token {index - example.start}, and the prompt has "
                f"tokens 0 to {length - 1}. Correct the position; indices leave BOS out."
            )
        return index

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
    interventions = request.study.interventions
    examples, means = encoder.examples(rows, warn), None
    if "patching" in interventions:
        aligned(examples, encoder, "patching", warn)
    if any(name.startswith("mean") for name in interventions):
        examples = grouped(examples, encoder.table, request.study.mean.group_by)
        means = plan_means(request, task, encoder, examples, warn)
    return Setting(model, task, encoder, examples, means)


def aligned(examples: Sequence[Example], encoder: Encoder, user: str, warn: Warn) -> list[Example]:
    """The pairs of equal token length, which is all that `user` can work on."""
    equal = [example for example in examples if example.aligned]
    if first := next((example for example in examples if not example.aligned), None):
        source, place = encoder.table.source, encoder.table.rows[first.row].place
        case = f"{place} has {len(first.clean)} and {len(first.corrupt)} tokens"
        if not equal:
            raise InputError(
                f"{source}: no pair has a clean and a corrupt prompt of equal token length ({case}), and "
                f"{user} needs that. Reword the pairs, or ask only for ablations."
            )
        warn(
            f"{source}: {len(examples) - len(equal)} of {len(examples)} pairs differ in token length "
            f"({case}), so {user} uses the other {len(equal)}."
        )
    return equal
