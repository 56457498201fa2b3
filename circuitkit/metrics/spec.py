"""What a metric needs and means. Planning reads this; it imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from circuitkit.errors import InputError, choices, shown
from circuitkit.metrics.sources import MetricSource, find_source

ANSWERS = ("correct", "incorrect")


@dataclass(frozen=True)
class MetricSpec:
    name: str
    needs: tuple[str, ...] = ANSWERS  # roles of columns, besides the prompts
    lower_is_better: bool = False
    differentiable: bool = True
    chance: float | None = None  # its value where the model prefers neither answer
    whole: bool = False  # whether it scores every token of an answer
    source: MetricSource | None = None  # of a user's own function
    phrase: str = ""  # what a report calls it

    @property
    def definition(self) -> list[str]:
        """Return all that can be seen of what it computes."""
        if self.source is None:
            return [self.name]
        return [self.name.partition(":")[2], self.source.digest, *self.source.changes]

    @property
    def key(self) -> list[str]:
        return [*self.definition, *(self.source.renewals if self.source else ())]


BUILT_IN = {
    spec.name: spec
    for spec in (
        MetricSpec("logit_diff", chance=0, phrase="the logit difference"),
        MetricSpec("prob_diff", chance=0, phrase="the probability difference"),
        MetricSpec("accuracy", differentiable=False, chance=0.5, phrase="the accuracy"),
        MetricSpec(
            "answer_logprob_diff", chance=0, whole=True, phrase="the answers' log-probability difference"
        ),
        MetricSpec("answer_logprob", needs=("correct",), whole=True, phrase="the answer's log-probability"),
        MetricSpec("kl", needs=(), lower_is_better=True, phrase="the KL divergence from the clean run"),
        MetricSpec("greater_than", needs=("year",), chance=0, phrase="the later years' lead in probability"),
    )
}


def find_metric(name: str, lower_is_better: bool | None, folder: Path) -> MetricSpec:
    if ":" in name:
        return MetricSpec(name, (), bool(lower_is_better), source=find_source(name, folder))
    spec = BUILT_IN.get(name.casefold().replace("-", "_"))
    if spec is None:
        raise InputError(f"unknown metric {shown(name)}. {choices(name, [*BUILT_IN, 'module:function'])}")
    if lower_is_better not in (None, spec.lower_is_better):
        raise InputError(f"the direction of `{spec.name}` is fixed. Remove `lower_is_better`.")
    return spec
