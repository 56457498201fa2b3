"""A task whose metric reads whole texts: what each example needs, and the keys of what is generated."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from circuitkit.circuits.circuit import Circuit
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, at
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.spec import Reads
from circuitkit.prompts.columns import answer_texts, find_columns, has_role, holds_ids
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.table import Row
from circuitkit.study.setting import Setting, in_blocks
from circuitkit.study.tasks import Task


def for_metric(examples: list[Example], task: Task, encoder: Encoder) -> list[Example]:
    """Check that each has room for its texts, and give it what the metric reads of its row."""
    if task.metric.reads is Reads.ANSWER:
        return examples
    table, mapping, decoding, ready = encoder.table, task.entry.columns, task.metric.decoding, []
    is_read = task.metric.name == "contains" and (
        has_role(table, "correct", mapping) or not task.metric.pattern
    )
    column = find_columns(table, ["correct"], mapping)["correct"] if is_read else None
    for example in examples:
        row, lengths = table.rows[example.row], (len(example.clean), len(example.corrupt))
        with at(f"{table.source}, {row.place}"):
            if not decoding and min(lengths) < 2:
                raise InputError(
                    "the text is one token, so none is predicted and it has no loss. Lengthen it."
                )
            if decoding and max(lengths) + decoding.max_new_tokens > encoder.tokens.context + 1:
                raise InputError(
                    f"with {decoding.max_new_tokens:,} new tokens, the prompt is past the context of "
                    f"{encoder.tokens.context:,}. Shorten it, or lower `max_new_tokens`."
                )
            ready.append(
                replace(example, cells=json.dumps(_cells(task, row, column))) if decoding else example
            )
    return ready


def _cells(task: Task, row: Row, answers: str | None) -> object:
    if task.metric.source:
        return row.cells
    if answers and holds_ids(answers):
        raise InputError(f"`{answers}` holds token ids, and `contains` looks for texts. Give the texts.")
    texts = [text for text in answer_texts(row.cells.get(answers or "", "")) if text.strip()]
    if answers and not (texts or task.metric.pattern):
        raise InputError(f"`{answers}` is empty, so there is nothing to look for. Fill it in.")
    return texts


class Prompted(NamedTuple):
    """One example to generate on."""

    key: str  # of its texts, in whichever row it stands
    example: Example
    seed: int


class Texts(NamedTuple):
    """What is generated on a setting's examples. Its keys have no metric in them."""

    key: str
    subject: str  # a hash of all but the examples
    circuit: Circuit | None  # None for the unmodified model
    files: dict[str, list[Prompted]]  # a block of examples, by the key of its file


def own_texts(setting: Setting, side: str = "clean") -> Texts:
    """Plan the unmodified model's texts. Both prompts of a pair are sampled with one seed."""
    decoding = setting.task.metric.decoding
    assert decoding
    subject = digest(ENGINE_VERSION, setting.model.key, decoding)

    def prompted(example: Example) -> Prompted:
        tokens, seed = getattr(example, side), decoding.seed_of(example.clean)
        key = digest(subject, tokens, seed if decoding.temperature else None)
        return Prompted(key, Example(tokens, tokens, row=example.row), seed)

    return _texts(subject, None, [list(map(prompted, block)) for block in in_blocks(setting.examples)])


def circuit_texts(setting: Setting, circuit: Circuit, intervention: str) -> Texts:
    keys, how, decoding = setting.keys, INTERVENTIONS[intervention], setting.task.metric.decoding
    assert decoding
    options = how.key(keys.options._replace(means=None, groups=()))
    trained = keys.trained_positions(circuit) if how.trained else []
    subject = digest(ENGINE_VERSION, keys.model, decoding, intervention, options, circuit.key, trained)
    facts, anchors = {row.number: row for row in keys.rows}, sorted(circuit.anchors)

    def prompted(example: Example) -> Prompted:
        row = facts[example.row]
        others = [example.corrupt * how.paired, example.donors * how.donors, row.group_means * how.means]
        key = digest(subject, example.clean, others, [*map(row.token_at, anchors)])
        return Prompted(key, example, decoding.seed_of(example.clean))

    return _texts(subject, circuit, [list(map(prompted, block)) for block in setting.blocks(intervention)])


def _texts(subject: str, circuit: Circuit | None, blocks: Sequence[list[Prompted]]) -> Texts:
    key = digest([(one.example.row, one.key) for block in blocks for one in block])
    return Texts(key, subject, circuit, {digest(key, number): block for number, block in enumerate(blocks)})
