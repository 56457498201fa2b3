"""The defaults that decide a score and were once otherwise, so that `diff` can name them as a cause."""

from collections.abc import Iterator

from circuitkit.circuits.graph import Graph
from circuitkit.interventions import INTERVENTIONS
from circuitkit.prompts.answers import Repair
from circuitkit.study.schema import Study
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import WHOLE_METRIC


def of_setting(study: Study, setting: Setting, intervention: str) -> Iterator[str]:
    how, task = INTERVENTIONS[intervention], setting.task
    has_unequal_pairs = any(example.counterparts for example in setting.examples)
    if how.paired and has_unequal_pairs and "align" not in task.entry.model_fields_set:
        yield "task.align"
    if how.positional and setting.keys.from_end and "align" not in study.mean.model_fields_set:
        yield "mean.align"
    if task.metric == WHOLE_METRIC and not task.entry.metric:
        yield "task.metric"
    for answers in (setting.encoder.answers[example.row] for example in setting.examples):
        if answers.n_moved or any(x.repair not in (None, Repair.ADDED) for x in answers.spellings):
            yield "the spaces before answers"
            return


def of_circuit(study: Study, setting: Setting, graph: Graph, is_discovered: bool) -> Iterator[str]:
    if graph.mlps_assumed:
        yield "background"
    is_split = (is_discovered or study.held_out) and not isinstance(setting.task.prompts, str)
    if is_split and "shuffle" not in study.split.model_fields_set:
        yield "split.shuffle"
