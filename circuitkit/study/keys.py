"""The cache's keys: each is a hash of all that decides a value, and of nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.positions import Position
from circuitkit.engine import ENGINE_VERSION
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.interventions.intervention import ReplacementInputs
from circuitkit.metrics.spec import MetricSpec
from circuitkit.prompts.example import Example
from circuitkit.prompts.named_positions import DIFF
from circuitkit.study.models import Model
from circuitkit.study.tasks import Task

if TYPE_CHECKING:
    from circuitkit.study.setting import Setting


def examples_key(model: Model, task: Task, examples: Sequence[Example]) -> str:
    content = [
        (example.row, example.clean, example.corrupt, example.correct, example.incorrect)
        for example in examples
    ]
    aligned = [(example.row, example.counterparts) for example in examples if example.counterparts]
    cells = [example.cells for example in examples if example.cells]
    return digest(ENGINE_VERSION, model.key, task.metric.key, [*content, *aligned, *cells])


def example_key(model: Model, metric: MetricSpec, example: Example) -> str:
    """Return the key of one example's baselines, in whichever row it stands."""
    return digest(
        ENGINE_VERSION,
        model.key,
        metric.key,
        example.clean,
        example.corrupt,
        example.correct,
        example.incorrect,
        *[example.cells] * bool(example.cells),
    )


class RowFacts(NamedTuple):
    """What the keys take from an example."""

    number: int
    key: str
    aligned: bool
    group: str
    group_means: str  # a hash of the prompts that its means are over
    anchors: Mapping[str, int]  # the index of each named position

    def token_at(self, position: Position) -> int:
        return self.anchors[position.name] + position.offset


@dataclass(frozen=True)
class Keys:
    """The keys of everything that is computed on one setting."""

    model: Sequence[str]
    examples: str
    means: str | None
    process_weights: bool
    rows: Sequence[RowFacts]
    seed: int
    draws: int
    unscored: str | None = None
    from_end: bool = False  # whether positional means count from the last token
    unscored_diffs: str | None = None  # a hash of where `diff` is in those unscored prompts
    _hashes: dict[str | Position, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def options(self) -> ReplacementInputs:
        return ReplacementInputs(
            self.process_weights,
            self.means,
            [row.group for row in self.rows],
            self.seed,
            self.draws,
            self.unscored,
            self.from_end,
        )

    def result(self, circuit: Circuit, intervention: str) -> str:
        if intervention not in self._hashes:
            self._hashes[intervention] = digest(intervention, INTERVENTIONS[intervention].key(self.options))
        positions = [self.position(position) for position in sorted(circuit.anchors)]
        positions += self.trained_positions(circuit) if INTERVENTIONS[intervention].trained else []
        return digest(self.examples, self._hashes[intervention], circuit.key, positions)

    def means_file(self, positional: bool) -> str:
        """Return the key of the mean activations. They are by position only where that is needed."""
        assert self.means
        if not positional:
            return digest(self.means, "without positions")
        return digest(self.means, "from the end") if self.from_end else self.means

    def constants_file(self, circuit: Circuit, intervention: str) -> str:
        """Return the key of the constants that are trained for a circuit."""
        options = INTERVENTIONS[intervention].key(self.options)
        return digest(ENGINE_VERSION, self.model, options, circuit.key, *self.trained_positions(circuit))

    def trained_positions(self, circuit: Circuit) -> list[str]:
        """Return what a circuit's constants depend on besides `unscored`, which has the positions of
        columns.
        """
        uses_diff = any(position.name == DIFF for position in circuit.anchors)
        return [self.unscored_diffs] if uses_diff and self.unscored_diffs else []

    def position(self, position: Position) -> str:
        if position not in self._hashes:
            self._hashes[position] = digest([row.token_at(position) for row in self.rows])
        return self._hashes[position]


def make_keys(setting: "Setting") -> Keys:
    model, task, means = setting.model, setting.task, setting.means
    rows = [
        RowFacts(
            number=example.row,
            key=example_key(model, task.metric, example),
            aligned=example.aligned,
            group=example.group,
            group_means=means.groups.get(example.group, "") if means else "",
            anchors={name: example.index(Position(name)) for name in ("", "end", *example.positions)},
        )
        for example in setting.examples
    ]
    computed = {DIFF} if setting.encoder.gives_diff else set()  # positions that no column gives
    unscored = [
        (prompt.clean, sorted(x for x in prompt.positions.items() if x[0] not in computed))
        for prompt in setting.unscored
    ]
    diffs = [prompt.positions.get(DIFF) for prompt in setting.unscored]
    return Keys(
        model=model.key,
        examples=examples_key(model, task, setting.examples),
        means=digest(ENGINE_VERSION, model.key, means.key) if means else None,
        process_weights=model.entry.process_weights,
        rows=rows,
        seed=setting.seed,
        draws=setting.draws,
        unscored=digest(unscored),
        from_end=bool(means and means.from_end),
        unscored_diffs=digest(diffs) if computed else None,
    )
