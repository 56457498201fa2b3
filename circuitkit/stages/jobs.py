"""Units of work. Each carries all that a worker needs but the model, and writes its own files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from circuitkit.circuits.circuit import Circuit
from circuitkit.metrics.spec import MetricSpec
from circuitkit.models.locate import Located
from circuitkit.prompts.example import Example
from circuitkit.store.folder import Folder

STAGES = ("discovery", "target", "baselines", "means", "scores")


@dataclass(frozen=True)
class Context:
    folder: Folder
    model: str
    task: str
    located: Located
    dtype: str
    process_weights: bool
    metric: MetricSpec
    device: str | None
    budget: int | None  # bytes for activations


@dataclass(frozen=True)
class Job:
    stage: ClassVar[str]
    context: Context
    key: str  # of the file that it writes
    examples: Sequence[Example]

    @property
    def name(self) -> str:
        return self.stage

    @property
    def size(self) -> int:
        """In the units that the job reports its progress in."""
        return len(self.examples)


class Baselines(Job):
    stage = "baselines"


class MeanActivations(Job):
    stage = "means"


@dataclass(frozen=True)
class Search(Job):
    stage = "discovery"
    method: str
    steps: int | None
    nodes: bool


@dataclass(frozen=True)
class Target(Job):
    """Finding the size at which a scored graph reaches a faithfulness."""

    stage = "target"
    graph: str
    faithfulness: float
    greedy: bool


@dataclass(frozen=True)
class Scores(Job):
    stage = "scores"
    intervention: str
    circuits: Mapping[str, Circuit]  # by the key of the result
    blocks: Mapping[int, range]  # a block's number -> its part of `examples`
    baselines: Sequence[str]
    means: str | None

    @property
    def name(self) -> str:
        return self.intervention

    @property
    def size(self) -> int:
        return len(self.circuits) * len(self.examples)


@dataclass(frozen=True)
class Wave:
    """Jobs that can run side by side, and the steps of the same stage that the store already has."""

    title: str
    jobs: Sequence[Job]
    cached: Sequence[tuple[str, str]] = ()  # (stage, name)


def step_name(name: str, model: str, task: str) -> str:
    return f"{name}: {model}, {task}"
