"""Asking the model about the answers that might have been meant with a leading space, or without."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.prompts.table import places
from circuitkit.steps.baselines import Baselines
from circuitkit.steps.missing import unknown_examples
from circuitkit.steps.run import Run
from circuitkit.store import results
from circuitkit.study.ambiguous import SPELLING_METRIC, AmbiguousAnswer, AmbiguousAnswers
from circuitkit.study.models import Model

FAR_LIKELIER = 10
NEGLIGIBLE = 1e-3  # between two spellings that are both so unlikely, the model has no opinion


class _SpellingOdds(NamedTuple):
    """The model's probability of each spelling of one answer."""

    answer: AmbiguousAnswer
    scored: float
    other: float

    @property
    def prefers_other(self) -> bool:
        return self.other > max(FAR_LIKELIER * self.scored, NEGLIGIBLE)


def jobs(run: Run, model: Model) -> Iterator[Baselines]:
    """A spelling's log-probability is the baseline of an example that has it as its whole answer."""
    for ambiguous in run.plan.ambiguous_answers_on(model):
        if examples := unknown_examples(run, ambiguous.examples):
            context = replace(run.context(model, ambiguous.task), metric=SPELLING_METRIC)
            yield Baselines(context, "spellings", digest([*examples]), len(examples), examples)


def check(run: Run, model: Model) -> None:
    """Stop the run if the model shows that most of a task's ambiguous answers were meant the other way."""
    for ambiguous in run.plan.ambiguous_answers_on(model):
        values = results.baselines_of(run.folder, ambiguous.examples)
        opinions = [
            _SpellingOdds(answer, *(math.exp(values[key]["y_clean"]) for key in answer.examples))
            for answer in ambiguous.rows
            if answer.examples.keys() <= values.keys()  # a job may have failed
        ]
        against = [opinion for opinion in opinions if opinion.prefers_other]
        if 2 * len(against) > len(opinions):
            raise InputError(_message(ambiguous, against, len(opinions)))
        if against:
            run.log.warn(_message(ambiguous, against, len(opinions)))


def _message(ambiguous: AmbiguousAnswers, against: list[_SpellingOdds], n_checked: int) -> str:
    table, model, first = ambiguous.table, ambiguous.model, against[0]
    text = model.card.tokens.text
    spelling = first.answer.spelling
    ours, theirs = ("".join(map(text, tokens)) for tokens in (spelling.tokens, spelling.other))
    literal = "set `task.literal_answers: true`"
    if spelling.repair:  # the other spelling is the typed one
        fixes = f"To score {theirs!r}, {literal}. To score {ours!r}, type it so and {literal}."
    else:
        fixes = f"To score {theirs!r}, type the answers with that space. To score {ours!r}, {literal}."
    rows = places(table.rows[opinion.answer.row] for opinion in against)
    return (
        f"{table.source}: in {len(against)} of {n_checked} rows checked ({rows}), {model.label} finds "
        f"another spelling of the answer far likelier, such as {theirs!r} (p = {first.other:.2g}) for the "
        f"{ours!r} that is scored (p = {first.scored:.2g}). {fixes}"
    )
