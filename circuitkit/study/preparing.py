"""From some rows of a task to a `Setting`: their tokens, and what the study's interventions need of them."""

from collections.abc import Sequence
from dataclasses import replace

from circuitkit.errors import InputError
from circuitkit.interventions import INTERVENTIONS
from circuitkit.prompts.donors import with_donors
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.table import places
from circuitkit.study.means import MeanPrompts, plan_means, with_groups
from circuitkit.study.models import Model
from circuitkit.study.request import Request
from circuitkit.study.schema import MeanSet
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Task, Warn
from circuitkit.study.texts import for_metric
from circuitkit.study.unscored import unscored_prompts


def make_setting(
    request: Request, model: Model, task: Task, encoder: Encoder, rows: Sequence[int], warn: Warn
) -> Setting:
    study, examples, means = request.study, encoder.examples(rows), None
    examples, names = for_metric(examples, task, encoder), _that_apply(request, task)
    interventions = [INTERVENTIONS[name] for name in names]
    for how in interventions:
        if how.paired:
            aligned(how.prepare(examples, study.seed), encoder, how.name)
    if any(how.uses_mean_set for how in interventions):
        if study.mean.over == "corrupt" and not study.mean.path:
            task.require_pairs("`mean.over: corrupt`")
        examples = with_groups(examples, encoder.table, study.mean)
        means = plan_means(request, task, encoder, examples, warn)
        examples = [replace(example, from_end=means.from_end) for example in examples]
        names = _that_replace_something(request, names, means, examples, encoder, warn)
        if any(how.donors for how in interventions):
            examples = with_donors(examples, means.prompts, study.mean.draws, study.seed)
            _check_donors(examples, encoder, study.mean)
    trains = any(how.trained for how in interventions)
    unscored = unscored_prompts(request, model, task, encoder, examples, warn) if trains else ()
    return Setting(model, task, encoder, examples, names, means, study.seed, study.mean.draws, unscored)


def _that_apply(request: Request, task: Task) -> list[str]:
    """With no corrupt prompts, leave out what needs them, or refuse it if the study asked for it."""
    names = list(dict.fromkeys(request.study.interventions))
    if task.has_pairs:
        return names
    kept = [name for name in names if not INTERVENTIONS[name].paired]
    for name in names:
        if name not in kept and (request.asks_for(name) or not kept):
            task.require_pairs(f"`{name}`")
    return kept


def _that_replace_something(
    request: Request,
    names: list[str],
    means: MeanPrompts,
    examples: list[Example],
    encoder: Encoder,
    warn: Warn,
) -> list[str]:
    """Leave out a positional mean that would change no value, or refuse it if the study asked for it."""
    kept = list(names)
    for name in names:
        if INTERVENTIONS[name].positional and (why := means.replaces_nothing(examples, encoder, name)):
            if request.asks_for(name) or len(kept) == 1:
                raise InputError(f"{why} Use more examples, larger groups or `mean: {{over: corrupt}}`.")
            warn(f"{why} It is left out.")
            kept.remove(name)
    return kept


def _check_donors(examples: Sequence[Example], encoder: Encoder, mean: MeanSet) -> None:
    if alone := [encoder.table.rows[example.row] for example in examples if not example.donors]:
        raise InputError(
            f"{encoder.table.source}, {places(alone)}: resample has no donor, since no other prompt of the "
            f"mean set{' and group' * bool(mean.group_by)} has that token length. Add one, or set "
            "`mean.path`."
        )


def aligned(examples: Sequence[Example], encoder: Encoder, user: str) -> list[Example]:
    """Return the pairs of equal token length or with counterparts, which is all that `user` can work on."""
    for example in (example for example in examples if not example.aligned):
        encoder.notice(
            "differ in token length, so with `task.align: false` patching, discovery and verdicts leave "
            "them out",
            encoder.table.rows[example.row],
        )
    if not (equal := [example for example in examples if example.aligned]):
        first = examples[0]
        raise InputError(
            f"{encoder.table.source}: no pair has a clean and a corrupt prompt of equal token length "
            f"({encoder.table.rows[first.row].place} has {len(first.clean)} and {len(first.corrupt)} "
            "tokens), and "
            f"{user} needs that. Remove `task.align: false`, reword the pairs, or ask only for ablations."
        )
    return equal
