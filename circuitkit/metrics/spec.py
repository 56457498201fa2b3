"""What a metric needs and means. Planning reads this; it imports no torch."""

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from circuitkit.errors import InputError, choices, shown
from circuitkit.metrics.sources import MetricSource, find_source
from circuitkit.prompts.decoding import Decoding

ANSWERS = ("correct", "incorrect")


class Reads(Enum):
    ANSWER = "the logits after the prompt"
    TOKENS = "the logits at every token of the prompt"
    TEXTS = "the text that is generated after the prompt"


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
    reads: Reads = Reads.ANSWER
    decoding: Decoding | None = None  # of a metric of texts
    pattern: str | None = None  # of `contains`

    @property
    def definition(self) -> list[str]:
        """Return all that can be seen of what it computes."""
        of_texts = [repr([*self.decoding, self.pattern])] if self.decoding else []
        if self.source is None:
            return [self.name, *of_texts]
        return [self.name.partition(":")[2], self.source.digest, *self.source.changes, *of_texts]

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
        MetricSpec("loss", needs=(), lower_is_better=True, phrase="the loss", reads=Reads.TOKENS),
        MetricSpec("contains", needs=(), phrase="the share of texts that match", reads=Reads.TEXTS),
        MetricSpec(
            "changed",
            needs=(),
            lower_is_better=True,
            phrase="the share of texts that differ",
            reads=Reads.TEXTS,
        ),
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


def for_generation(spec: MetricSpec, decoding: Decoding | None, pattern: str | None) -> MetricSpec:
    """Return the metric as it is under a task's `generate` and `pattern`. A user's own then reads texts."""
    if pattern and spec.name != "contains":
        raise InputError("`task.pattern` is for the metric `contains`, with `task.generate`. Set those.")
    if not decoding:
        if spec.reads is Reads.TEXTS:
            raise InputError(f"`{spec.name}` reads generated texts. Add `generate: {{}}` to the task.")
        return spec
    if spec.reads is not Reads.TEXTS and not spec.source:
        raise InputError(
            f"`{spec.name}` reads logits, and `task.generate` gives texts. Use `contains`, `changed` or your "
            "own function of the texts, or remove `generate`."
        )
    return replace(spec, reads=Reads.TEXTS, decoding=decoding, pattern=pattern)
