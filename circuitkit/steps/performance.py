"""Whether the model does the task at all and, if it seems not to, whether it would without BOS."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from circuitkit.metrics.spec import MetricSpec
from circuitkit.prompts.example import Example
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.store.records import Fields
from circuitkit.study.keys import example_key
from circuitkit.study.setting import Setting

FAR_RANK, NEAR_RANK = 10, 3  # median ranks of the correct answer
MOST_TRIED = 64  # examples, without BOS


class Performance(NamedTuple):
    """The model on the clean prompts."""

    metric: MetricSpec
    y_clean: float
    median_rank: float | None  # of the correct answer, if the metric reads one
    top_share: float

    @classmethod
    def of(cls, metric: MetricSpec, baselines: Collection[Fields]) -> "Performance":
        ranks = [row["answer_rank"] for row in baselines if row["answer_rank"] is not None]
        y_clean = sum(row["y_clean"] for row in baselines) / len(baselines)
        return cls(metric, y_clean, median(ranks) if ranks else None, fmean([x == 1 for x in ranks] or [0]))

    @property
    def prefers_incorrect(self) -> bool:
        return self.metric.chance is not None and self.y_clean < self.metric.chance

    @property
    def fails(self) -> bool:
        return self.prefers_incorrect or (self.median_rank or 0) > FAR_RANK

    @property
    def succeeds(self) -> bool:
        return not self.prefers_incorrect and (self.median_rank or 0) <= NEAR_RANK


def without_bos(run: Run, setting: Setting) -> dict[str, Example]:
    """Return by key the examples to try without BOS. There are none unless the model fails with it."""
    model, with_bos = setting.model, _performance(run, setting, [row.key for row in setting.keys.rows])
    if not (setting in run.plan.own_settings and model.entry.bos and with_bos and with_bos.fails):
        return {}
    tried = [
        replace(example, clean=example.clean[1:], corrupt=example.corrupt[1:], start=0, counterparts=())
        for example in setting.examples[:MOST_TRIED]
        if example.start and min(len(example.clean), len(example.corrupt)) > 1
    ]
    return {example_key(model, setting.task.metric, example): example for example in tried}


def warnings(run: Run, setting: Setting) -> Iterator[str]:
    found = _performance(run, setting, [row.key for row in setting.keys.rows])
    if not (found and found.fails):
        return
    if found.prefers_incorrect:
        what = (
            f"on the clean prompts the model prefers the incorrect answer ({found.metric.name} is "
            f"{found.y_clean:.3g}). Token ids made for another model, such as GPT-2's on Pythia, are a usual "
            "cause."
        )
    else:
        what = (
            f"the model may not do this task. The correct answer's median rank is {found.median_rank:,.0f}, "
            f"and it is the top token on {found.top_share:.0%} of the clean prompts."
        )
    bare = _performance(run, setting, list(without_bos(run, setting)))
    yield f"{setting.model.label}, {setting.task.label}: {what}{_about_bos(bare) if bare else ''}"


def _about_bos(bare: Performance) -> str:
    if not bare.succeeds:
        return " It does not do the task without BOS either."
    return (
        f" Without BOS it does the task: {bare.metric.name} is {bare.y_clean:.3g}, and the answer is the top "
        f"token on {bare.top_share:.0%} of the prompts. Set `prepend_bos: false` for the model."
    )


def _performance(run: Run, setting: Setting, keys: list[str]) -> Performance | None:
    """It is None while the store lacks any of these baselines."""
    values = results.baselines_of(run.folder, keys)
    if not keys or not values.keys() >= set(keys):
        return None
    return Performance.of(setting.task.metric, [values[key] for key in keys])
