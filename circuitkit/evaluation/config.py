"""The keys of `evaluate_circuit`'s dict."""

from typing import Any, Self

from pydantic import Field, model_validator

from circuitkit.errors import InputError
from circuitkit.study.schema import Count, Many, MeanSet, Section, Text


class Discover(Section):
    short = "algorithm"
    algorithm: Text = "eap-ig"
    task: Any = None
    level: Text | None = None
    n_examples: Count | None = None
    edges: int | None = None
    nodes: int | None = None
    sparsity: float | None = None
    threshold: float | None = None
    target: float | None = None
    greedy: bool = False
    steps: int | None = None
    held_out: bool = True


class Evaluate(Section):
    pillars: Many[Text] = Field(default=["patching", "ablation"])
    n_examples: Count | None = None
    intervention: Text | None = None
    mean: MeanSet | None = None
    controls: int | None = None
    knockouts: bool = False
    curves: bool = False


class Config(Section):
    model: Any
    task: Any = None
    circuit: Any = None
    discovery: Discover | None = None
    eval: Evaluate = Evaluate()
    output_dir: Text = "results"
    device: Any = None
    precision: Any = None
    seed: int = 0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.circuit is None) == (self.discovery is None):
            raise InputError("give either `circuit` or `discovery`.")
        inner = self.discovery and self.discovery.task
        if self.task is None and inner is None:
            raise InputError("the key `task` is missing. Add it.")
        if not (self.task is None or inner is None or self.task is inner or str(self.task) == str(inner)):
            raise InputError("`task` and `discovery.task` differ. Give one task.")
        return self
