"""The keys of `evaluate_circuit`'s dict."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, create_model, model_validator

from circuitkit.api.pillar_report import PILLARS, PillarReport, chosen
from circuitkit.api.pipeline import Pipeline
from circuitkit.discovery.options import DEFAULT_METHOD, Options
from circuitkit.errors import InputError
from circuitkit.interventions import MEAN
from circuitkit.sections import Count, Many, Section, Text, validate
from circuitkit.study.schema import MeanSet


class _Search(Section):
    short = "algorithm"
    algorithm: Text = DEFAULT_METHOD
    task: Any = None


# `Pipeline.discover` checks the values.
_OPTIONS: dict[str, Any] = {key: (Any, None) for key in Options.model_fields if key != "discover"}
Discover: Any = create_model("Discover", __base__=_Search, **_OPTIONS)


class Evaluate(Section):
    pillars: Many[Text] = Field(default=list(PILLARS))
    n_examples: Count | None = None
    intervention: Many[Text] | None = None
    mean: MeanSet | None = None
    controls: int | None = None
    knockouts: bool = False
    curves: bool = False
    additions: bool = False
    n_stability_runs: int | None = None
    target_task: Any = None
    robustness: Any = None
    unrelated: Any = None
    n_search_examples: int | None = None
    n_greedy_runs: int | None = None
    maps: Any = None
    map_tokens: Text | None = None
    paths: Any = None
    attention: bool = False


class Config(Section):
    model: Any
    task: Any = None
    circuit: Any = None
    discovery: Discover | None = None
    eval: Evaluate = Evaluate()
    output_dir: Text = "results"
    device: Any = None
    precision: Any = None
    tokenizer: Any = None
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


def evaluate_circuit(config: Mapping[str, Any]) -> PillarReport:
    """Run a `Pipeline` from one dict: `model`, `task`, `circuit` or `discovery`, and `eval`."""
    keys = validate(Config, config)
    search = keys.discovery
    task = keys.task if keys.task is not None else search and search.task
    pipe = Pipeline(
        keys.model,
        task,
        keys.circuit,
        keys.output_dir,
        keys.device,
        keys.precision,
        seed=keys.seed,
        tokenizer=keys.tokenizer,
    )
    chosen(keys.eval.pillars, keys.eval.intervention, MEAN.name)  # refuse before discovery's work
    if search:
        pipe.discover(**{key: value for key, value in search if key != "task" and value is not None})
    return pipe.evaluate(**dict(keys.eval))
