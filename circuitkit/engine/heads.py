"""What nodes do on the clean run: where heads attend, and what each node writes to the logit difference."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import Position
from circuitkit.engine import dense, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.replacement import constant_z
from circuitkit.engine.weights import Weights
from circuitkit.prompts.example import Example


class Observed(NamedTuple):
    """By node, means over the examples."""

    attention: dict[int, Tensor]  # of heads: [query, key]
    effects: dict[int, Tensor]  # empty unless each example has both answers


@torch.no_grad()
def observe(
    weights: Weights,
    examples: Sequence[Example],
    nodes: Sequence[int],
    positions: Sequence[Position],
    process_weights: bool = False,
    budget: int | None = None,
) -> Observed:
    """With `process_weights`, a head's constant part is not counted as its output."""
    means, has_answers = Observed({}, {}), all(example.correct and example.incorrect for example in examples)
    work = partial(_sums, weights, nodes, positions, has_answers, process_weights)
    for _, sums in map_batches(weights, examples, work, 0, budget):
        for mean, part in zip(means, sums, strict=True):
            for node, value in part.items():
                mean[node] = mean.get(node, 0) + value.cpu().double() / len(examples)
    return means


def _sums(
    weights: Weights,
    nodes: Sequence[int],
    positions: Sequence[Position],
    has_answers: bool,
    process_weights: bool,
    batch: list[Example],
) -> Observed:
    layout, shape = Layout(batch, weights.device), weights.shape
    at = indices([[example.index(position) for position in positions] for example in batch], weights.device)
    patterns, outputs = {}, {}
    for number, seen in enumerate(dense.forward(weights, ops.embed(weights, layout.clean), layout)):
        attention, (q, k, _) = weights.layers[number].attention, seen.qkv.chunk(3)
        for node in (node for node in nodes if shape.nodes[node].layer == number):
            if not shape.is_head(node):
                outputs[node] = seen.mlp_out[layout.last]
                continue
            head = shape.nodes[node].head
            queries, keys = q[None, head, layout.grid.gather(1, at)], k[None, head, layout.grid]
            [pattern] = ops.attention_pattern(attention, queries, keys, at)
            patterns[node] = pattern.gather(2, at[:, None].expand(-1, len(positions), -1)).sum(0)
            z = seen.z[head, layout.last] - constant_z(attention, process_weights)[head]
            outputs[node] = ops.with_gain(attention, z @ attention.w_out[head].to(z.dtype))
    if not has_answers:
        return Observed(patterns, {})
    direction = _answer_direction(weights, batch, seen.out[layout.last])
    return Observed(patterns, {node: (output * direction).sum() for node, output in outputs.items()})


def _answer_direction(weights: Weights, batch: Sequence[Example], last: Tensor) -> Tensor:
    """[example, d_model]: the logit difference as a linear function of the last stream, divisor held."""

    def mean_row(tokens: tuple[int, ...], whole: bool) -> Tensor:
        rows = weights.unembedding.weight[indices(tokens[:1] if whole else tokens, weights.device)]
        return rows.to(weights.dtype).mean(0)

    direction = torch.stack([mean_row(e.correct, e.whole) - mean_row(e.incorrect, e.whole) for e in batch])
    if not (norm := weights.final_norm).active:
        return direction
    direction = direction * norm.weight
    if norm.centre:
        direction, last = (x - x.mean(-1, keepdim=True) for x in (direction, last))
    return direction * ops.inverse_divisor(last, norm)
