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

MOST_DOUBTS, SPELLING_METRIC = 128, BUILT_IN["answer_logprob"]


class Doubt(NamedTuple):
    row: int
    spelling: Spelling  # of its correct answer
    examples: dict[str, Example]  # by key: the clean prompt with the spelling that is scored, then the other


class Doubts(NamedTuple):
    """Those of one task, as one model's tokenizer reads it."""

    model: Model
    task: Task
    table: Table
    rows: list[Doubt]

    @property
    def examples(self) -> dict[str, Example]:
        return {key: example for doubt in self.rows for key, example in doubt.examples.items()}


def doubts_of(model: Model, task: Task, encoder: Encoder) -> Doubts:
    """Among the rows that the encoder has read. Of many, a sample is drawn by a hash of the prompts."""
    spellings = {row: answers.correct[0] for row, answers in encoder.answers.items() if answers.correct}
    rows = [row for row, spelling in spellings.items() if spelling.other not in ((), spelling.tokens)]
    if len(rows) > MOST_DOUBTS:
        rows = sorted(rows, key=lambda row: digest(pair_of(encoder, row)))[:MOST_DOUBTS]
    found = []
    for example in encoder.examples(sorted(rows)):
        spelling, prompt = spellings[example.row], example.clean
        both = [Example(prompt, prompt, answer, whole=True) for answer in (spelling.tokens, spelling.other)]
        if all(len(prompt) + len(spelled.correct) <= model.card.tokens.context for spelled in both):
            keyed = {example_key(model, SPELLING_METRIC, spelled): spelled for spelled in both}
            found.append(Doubt(example.row, spelling, keyed))
    return Doubts(model, task, encoder.table, found)
