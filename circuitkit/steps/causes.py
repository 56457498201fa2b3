"""Likely causes of scores that would mislead, named only where the data show them."""

from collections.abc import Sequence
from itertools import combinations

import numpy

from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.spec import Reads
from circuitkit.steps.missing import RequestedResults, stored_baselines
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.study.setting import Setting

TRACKS = 0.7  # the correlation from which the empty circuit's values are put down to the answers' lengths
ROUNDING = 1e-5


def why_empty_scores(run: Run, by_model: Sequence[RequestedResults], model: str, task: str) -> list[str]:
    """Return sentences on why the empty circuit has a high F there."""
    [wanted] = [requested.wanted for requested in by_model if requested.model.label == model]
    empties = [
        result for result in wanted if result.variant.role == "empty" and result.setting.task.label == task
    ]
    stored, sentences, correlations = results.stored_results(run.folder), [], []
    for result in empties:
        examples = result.setting.examples
        lengths = numpy.array([len(example.incorrect) - len(example.correct) for example in examples])
        if (
            result.setting.task.metric.whole
            and not INTERVENTIONS[result.intervention].paired
            and lengths.std()
        ):
            rows = [example.row for example in examples]
            values = results.read_grid(run.folder, [result.key], rows, stored.files_with([result.key]))[
                0, :, 2
            ]
            correlations += [numpy.corrcoef(values, lengths)[0, 1]] if values.std() > 0 else []
    if max(correlations, default=0) >= TRACKS:
        sentences.append(
            f"Its values track the answers' lengths in tokens (r = {max(correlations):.2f}), since each "
            "token lowers a log-probability. Use answers of equal length."
        )
    if n_swapped := max((_n_swapped(result.setting) for result in empties), default=0):
        sentences.append(f"{n_swapped:,} pairs also appear with their sides swapped, which pulls it to 0.5.")
    return sentences


def _n_swapped(setting: Setting) -> int:
    pairs = {(example.clean, example.corrupt) for example in setting.examples}
    return sum(clean != corrupt and (corrupt, clean) in pairs for clean, corrupt in pairs)


def warn_of_identical_models(run: Run, by_model: Sequence[RequestedResults]) -> None:
    """Compare the models by what they compute, since the same weights can be saved in different bytes."""
    firsts = {setting.model: setting for setting in reversed(run.plan.settings)}
    if len(firsts) < 2:
        return
    outputs = {requested.model: _outputs(run, requested, firsts[requested.model]) for requested in by_model}
    for first, second in combinations(run.plan.models, 2):
        ours, theirs = outputs[first], outputs[second]
        if first.entry.process_weights != second.entry.process_weights or ours is None or theirs is None:
            continue
        if ours.shape == theirs.shape and numpy.allclose(ours, theirs, rtol=ROUNDING, atol=0):
            run.log.warn(
                f"{first.label} and {second.label} make the same predictions on every prompt, so their "
                "weights are identical. Some published checkpoints are copies of others: check these two."
            )


def _outputs(run: Run, requested: RequestedResults, setting: Setting) -> numpy.ndarray | None:
    """Return [example, token]: its top probabilities, on the first rows of this task that were scored."""
    scored = (other for other in requested.settings if other.task is setting.task)
    baselines = next(filter(None, (stored_baselines(run, other) for other in scored)), None)
    if not baselines or setting.task.metric.reads is not Reads.ANSWER:
        return None
    return numpy.array([row["top_probabilities"] for row in baselines.values()])
