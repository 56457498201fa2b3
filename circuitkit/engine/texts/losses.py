"""The metric `loss`: the mean, over a text's tokens after the first, of minus their log probability."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from circuitkit.engine.answers import added, parts_of
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import indices
from circuitkit.engine.matmuls import USUAL_ROWS
from circuitkit.engine.texts.one_pass import WholeModel
from circuitkit.prompts.example import Example


@torch.inference_mode()
def losses(one: WholeModel, examples: Sequence[Example]) -> Tensor:
    """Return [example], in float64 on the CPU."""
    parts, owners = parts_of(examples, one.draws)
    values = torch.empty(len(parts), dtype=torch.float64)
    for numbers, some in map_batches(one.model, parts, partial(_batch, one), one.floats_a_row, one.budget):
        values[numbers] = some
    return added(values, owners, 0) / owners.bincount()


def _batch(one: WholeModel, examples: list[Example]) -> Tensor:
    model, layout = one.model, one.lay_out(examples)
    stream, texts = one.final_stream(layout), [example.clean for example in layout.examples]
    rows = torch.cat([own[: len(text) - 1] for own, text in zip(layout.grid, texts, strict=True)])
    targets = indices([token for text in texts for token in text[1:]], model.device)
    at_once = max(1, min(USUAL_ROWS, one.budget // (32 * model.sizes.vocab)))
    by_token = torch.cat(
        [
            functional.cross_entropy(model.logits(stream[some]), following, reduction="none")
            for some, following in zip(rows.split(at_once), targets.split(at_once), strict=True)
        ]
    )
    return torch.stack([own.mean() for own in by_token.cpu().double().split([len(x) - 1 for x in texts])])
