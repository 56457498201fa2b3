"""Whole answers: an example is scored as one part for each token of each answer, and the parts are added."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from circuitkit.prompts.example import Example


def parts_of(
    examples: Sequence[Example], draws: Callable[[Example], list[Example]] = lambda example: [example]
) -> tuple[list[Example], Tensor]:
    """Split the examples into parts of one answer token each, and say whose part each is.

    The first part has both answers' first tokens.
    """
    parts, owners = [], []
    for number, example in enumerate(examples):
        own = [part for draw in draws(example) for part in (_parts(draw) if draw.whole else [draw])]
        parts += own
        owners += [number] * len(own)
    return parts, torch.tensor(owners)


def _parts(example: Example) -> list[Example]:
    first = replace(example, correct=example.correct[:1], incorrect=example.incorrect[:1], whole=False)
    parts = [first]
    for n in range(1, len(example.correct)):
        longer = continued(first, example.correct[:n])
        parts.append(replace(longer, correct=(example.correct[n],), incorrect=()))
    for n in range(1, len(example.incorrect)):
        longer = continued(first, example.incorrect[:n])
        parts.append(replace(longer, correct=(), incorrect=(example.incorrect[n],)))
    return parts


def continued(example: Example, tokens: tuple[int, ...]) -> Example:
    """Return the example with the start of an answer or a reply after both of its prompts."""
    appended = range(len(example.corrupt), len(example.corrupt) + len(tokens))
    return replace(
        example,
        clean=example.clean + tokens,
        corrupt=example.corrupt + tokens,
        tail=len(tokens),
        counterparts=(*example.counterparts, *appended) if example.counterparts else (),
    )


def added(values: Tensor, owners: Tensor, dim: int) -> Tensor:
    """Add up along `dim`, from a value for each part to one for each example."""
    if (n_examples := int(owners[-1]) + 1) == len(owners):
        return values
    sums = values.new_zeros(*values.shape[:dim], n_examples, *values.shape[dim + 1 :])
    return sums.index_add_(dim, owners, values)
