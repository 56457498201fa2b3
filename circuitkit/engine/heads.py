"""What nodes do on the clean run: where heads attend, and what each node writes to the logit difference."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import Position
from circuitkit.engine import dense
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.network import Network
from circuitkit.engine.norms import inverse_divisor
from circuitkit.prompts.example import Example


class Observed(NamedTuple):
    """These are means over the examples, by node."""

    attention: dict[int, Tensor]  # of heads that have a pattern: [query, key]
    effects: dict[int, Tensor]  # empty unless each example has both answers


@torch.no_grad()
def observe(
    model: Network,
    examples: Sequence[Example],
    nodes: Sequence[int],
    positions: Sequence[Position],
    process_weights: bool = False,
    budget: int | None = None,
) -> Observed:
    """With `process_weights`, a head's constant part is not counted as its output."""
    means, has_answers = Observed({}, {}), all(example.correct and example.incorrect for example in examples)
    work = partial(_sums, model, nodes, positions, has_answers, process_weights)
    for _, sums in map_batches(model, examples, work, 0, budget):
        for mean, part in zip(means, sums, strict=True):
            for node, value in part.items():
                mean[node] = mean.get(node, 0) + value.cpu().double() / len(examples)
    return means


def _sums(
    model: Network,
    nodes: Sequence[int],
    positions: Sequence[Position],
    has_answers: bool,
    process_weights: bool,
    batch: list[Example],
) -> Observed:
    layout, shape = Layout(batch, model.device), model.shape
    at = indices([[example.index(position) for position in positions] for example in batch], model.device)
    patterns, outputs = {}, {}
    for number, seen in enumerate(dense.clean_run(model, layout)):
        attention = model.layers[number].attention
        constant = attention.constant_z(seen.out[0]) * process_weights
        for node in (node for node in nodes if shape.nodes[node].layer == number):
            if not shape.is_head(node):
                outputs[node] = seen.mlp_out[layout.last]
                continue
            head = shape.nodes[node].head
            if (pattern := attention.pattern(seen, head, at, layout)) is not None:
                patterns[node] = pattern.gather(2, at[:, None].expand(-1, len(positions), -1)).sum(0)
            z = seen.z[head, layout.last] - constant[head]
            outputs[node] = attention.with_gain(z @ attention.w_out[head].to(z.dtype))
    if not has_answers:
        return Observed(patterns, {})
    direction = _answer_direction(model, batch, seen.out[layout.last])
    return Observed(patterns, {node: (output * direction).sum() for node, output in outputs.items()})


def _answer_direction(model: Network, batch: Sequence[Example], last: Tensor) -> Tensor:
    """Return [example, d_model]: the logit difference as a linear function of the last stream, divisor
    held.
    """

    def mean_row(tokens: tuple[int, ...], whole: bool) -> Tensor:
        rows = model.unembedding.weight[indices(tokens[:1] if whole else tokens, model.device)]
        return rows.to(model.dtype).mean(0)

    direction = torch.stack([mean_row(e.correct, e.whole) - mean_row(e.incorrect, e.whole) for e in batch])
    direction = direction * model.logit_multiplier
    if not (norm := model.final_norm).active:
        return direction
    direction = direction * norm.weight
    if norm.centre:
        direction, last = (x - x.mean(-1, keepdim=True) for x in (direction, last))
    return direction * inverse_divisor(last, norm)


def weight_norms(model: Network) -> list[float]:
    """Return the Frobenius norm of each head's four matrices, and of each MLP's, in the nodes' order."""

    def norm(matrices: list[Tensor]) -> float:
        return math.hypot(*(float(matrix.float().norm()) for matrix in matrices))

    norms = []
    for number, layer in enumerate(model.layers):
        heads = layer.attention
        norms += [norm([w_out, *heads.projections(head)]) for head, w_out in enumerate(heads.w_out)]
        norms += [norm(layer.mlp.matrices())] if model.shape.has_mlp(number) else []
    return norms
