"""What a `discover` entry asks for: the method, the examples, and the keys of what it finds."""

from dataclasses import dataclass, field
from functools import cached_property

from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.planning.models import Model
from circuitkit.planning.setting import aligned, examples_key
from circuitkit.planning.tasks import Task, Warn
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.study.schema import CircuitEntry

DEFAULT_STEPS = 5
DEFAULT_EXAMPLES = 128


@dataclass(frozen=True, eq=False)
class Discovery:
    entry: CircuitEntry
    model: Model
    task: Task
    examples: list[Example] = field(repr=False)

    @property
    def name(self) -> str:
        nodes = self.entry.finds_nodes and self.entry.discover != "exact"
        return self.entry.name or f"{self.entry.discover}{'-nodes' * nodes}{'-greedy' * self.entry.greedy}"

    @property
    def steps(self) -> int | None:
        return self.entry.steps or DEFAULT_STEPS if self.entry.discover == "eap-ig" else None

    @cached_property
    def key(self) -> str:
        """Of the scores. The size of the circuit is not part of it."""
        method = [self.entry.discover, self.steps, self.entry.finds_nodes, self.task.metric.lower_is_better]
        return digest(examples_key(self.model, self.task, self.examples), method)

    def target_key(self, target: float) -> str:
        return digest(self.key, target, self.entry.greedy)

    @property
    def description(self) -> str:
        steps = f" with {self.steps} steps" if self.steps else ""
        rows = f"examples {self.examples[0].row} to {self.examples[-1].row}"
        scored = "other examples" if self.entry.held_out else "examples that include those"
        source = f"{rows} ({len(self.examples)} pairs)"
        return f"found by {self.entry.discover}{steps} on {source}, scored on {scored}"


def rows_to_find_on(entry: CircuitEntry, available: int, evaluated: int, warn: Warn) -> int:
    if entry.n_examples is None:
        return max(1, min(DEFAULT_EXAMPLES, available // 2)) if entry.held_out else evaluated
    if entry.n_examples > available:
        warn(f"Discovery asks for {entry.n_examples} examples, and the task has {available}: all are used.")
    return min(entry.n_examples, available)


def plan_discovery(
    entry: CircuitEntry, model: Model, task: Task, encoder: Encoder, n: int, warn: Warn
) -> Discovery:
    if entry.discover != "exact" and not task.metric.differentiable:
        raise InputError(f"`{task.metric.name}` has no gradient. Use the method `exact`, or another metric.")
    if entry.discover == "eap" and task.metric.name == "kl":
        raise InputError("`kl` has a gradient of 0 on the clean run, where eap takes it. Use eap-ig.")
    shape = model.card.shape
    for sizes, most, what in (
        (entry.edges, shape.n_edges, "edges"),
        (entry.nodes, shape.logits - 1, "nodes"),
    ):
        if max(sizes, default=0) > most:
            raise InputError(f"{model.label} has {most:,} {what}, not {max(sizes):,}. Ask for fewer.")
    return Discovery(
        entry, model, task, aligned(encoder.examples(range(n), warn), encoder, "discovery", warn)
    )


def unseen_rows(encoder: Encoder, n_found_on: int) -> list[int]:
    """The rows whose clean prompt is not among the first `n_found_on`."""
    prompts = [row.cells.get(encoder.roles["clean"]) for row in encoder.table.rows]
    seen = set(prompts[:n_found_on])
    return [number for number, prompt in enumerate(prompts) if prompt not in seen]


def held_out_rows(encoder: Encoder, n_found_on: int, n_wanted: int | None) -> list[int]:
    rows = unseen_rows(encoder, n_found_on)[:n_wanted]
    if not rows:
        raise InputError(
            f"{encoder.table.source}: discovery on {n_found_on} examples leaves none to evaluate on. Lower "
            "its `n_examples`, or set `held_out: false`."
        )
    return rows
