"""The rows whose text cannot tell whether the answer is meant with a leading space. The model is asked."""

from typing import NamedTuple

from circuitkit.files import digest
from circuitkit.metrics.spec import BUILT_IN
from circuitkit.prompts.answers import Spelling
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.marks import pair_of
from circuitkit.prompts.table import Table
from circuitkit.study.keys import example_key
from circuitkit.study.models import Model
from circuitkit.study.tasks import Task

MOST_CHECKED, SPELLING_METRIC = 128, BUILT_IN["answer_logprob"]


class AmbiguousAnswer(NamedTuple):
    row: int
    spelling: Spelling  # of its correct answer
    examples: dict[str, Example]  # by key: the clean prompt with the spelling that is scored, then the other


class AmbiguousAnswers(NamedTuple):
    """These are the ambiguous answers of one task, as one model's tokenizer reads it."""

    model: Model
    task: Task
    table: Table
    rows: list[AmbiguousAnswer]

    @property
    def examples(self) -> dict[str, Example]:
        return {key: example for answer in self.rows for key, example in answer.examples.items()}


def ambiguous_answers(model: Model, task: Task, encoder: Encoder) -> AmbiguousAnswers:
    """Find them among the rows that the encoder has read.

    Of many, a sample is drawn by a hash of the prompts.
    """
    spellings = {row: answers.correct[0] for row, answers in encoder.answers.items() if answers.correct}
    rows = [row for row, spelling in spellings.items() if spelling.other not in ((), spelling.tokens)]
    if len(rows) > MOST_CHECKED:
        rows = sorted(rows, key=lambda row: digest(pair_of(encoder, row)))[:MOST_CHECKED]
    found = []
    for example in encoder.examples(sorted(rows)):
        spelling, prompt = spellings[example.row], example.clean
        both = [Example(prompt, prompt, answer, whole=True) for answer in (spelling.tokens, spelling.other)]
        if all(len(prompt) + len(spelled.correct) <= model.card.tokens.context for spelled in both):
            keyed = {example_key(model, SPELLING_METRIC, spelled): spelled for spelled in both}
            found.append(AmbiguousAnswer(example.row, spelling, keyed))
    return AmbiguousAnswers(model, task, encoder.table, found)
