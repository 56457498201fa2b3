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
from circuitkit.study.doubts import SPELLING_METRIC, Doubt, Doubts
from circuitkit.study.models import Model

FAR_LIKELIER = 10
NEGLIGIBLE = 1e-3  # between two spellings that are both so unlikely, the model has no opinion


class _Opinion(NamedTuple):
    """The model's probability of each spelling of one answer."""

    doubt: Doubt
    scored: float
    other: float

    @property
    def prefers_other(self) -> bool:
        return self.other > max(FAR_LIKELIER * self.scored, NEGLIGIBLE)


def jobs(run: Run, model: Model) -> Iterator[Baselines]:
    """A spelling's log-probability is the baseline of an example that has it as its whole answer."""
    for doubts in run.plan.doubts_on(model):
        if examples := unknown_examples(run, doubts.examples):
            context = replace(run.context(model, doubts.task), metric=SPELLING_METRIC)
            yield Baselines(context, "spellings", digest([*examples]), len(examples), examples)


def check(run: Run, model: Model) -> None:
    """Stop the run if the model shows that most of a task's doubtful answers were meant the other way."""
    for doubts in run.plan.doubts_on(model):
        values = results.baselines_of(run.folder, doubts.examples)
        opinions = [
            _Opinion(doubt, *(math.exp(values[key]["y_clean"]) for key in doubt.examples))
            for doubt in doubts.rows
            if doubt.examples.keys() <= values.keys()  # a job may have failed
        ]
        against = [opinion for opinion in opinions if opinion.prefers_other]
        if 2 * len(against) > len(opinions):
            raise InputError(_message(doubts, against, len(opinions)))
        if against:
            run.log.warn(_message(doubts, against, len(opinions)))


def _message(doubts: Doubts, against: list[_Opinion], n_checked: int) -> str:
    table, first, text = doubts.table, against[0], doubts.model.card.tokens.text
    spelling = first.doubt.spelling
    ours, theirs = ("".join(map(text, tokens)) for tokens in (spelling.tokens, spelling.other))
    literal = "set `task.literal_answers: true`"
    if spelling.repair:  # the other spelling is the typed one
        fixes = f"To score {theirs!r}, {literal}. To score {ours!r}, type it so and {literal}."
    else:
        fixes = f"To score {theirs!r}, type the answers with that space. To score {ours!r}, {literal}."
    rows = places(table.rows[opinion.doubt.row] for opinion in against)
    return (
        f"{table.source}: in {len(against)} of {n_checked} rows checked ({rows}), {doubts.model.label} finds "
        f"another spelling of the answer far likelier, such as {theirs!r} (p = {first.other:.2g}) for the "
        f"{ours!r} that is scored (p = {first.scored:.2g}). {fixes}"
    )
