"""Edge attribution patching (Syed et al. 2023) and its integrated-gradients form (Hanna et al. 2024)."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from circuitkit.circuits.positions import Where
from circuitkit.circuits.shape import HEAD_PARTS, INPUT, Shape, reader_of
from circuitkit.engine import dense, memory, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.metric import Metric
from circuitkit.engine.replacement import Replacement, Replacer
from circuitkit.engine.weights import Attention, Norm, Weights
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


def edge_scores(
    weights: Weights,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float] = (1.0,),
    budget: int | None = None,
) -> Tensor:
    """[example, source, reader]: (clean - corrupt output) . d metric / d reader's input.

    Gradients are averaged over `points` on the line from the corrupt embeddings (0) to the clean (1).
    """
    scores = torch.empty(len(examples), *_table_size(weights.shape), dtype=weights.dtype)
    floats = memory.gradient_floats(weights.sizes, max(len(example.clean) for example in examples))
    work = partial(_batch_scores, weights, metric, points)
    for numbers, part in map_batches(weights, examples, work, floats, budget):
        scores[numbers] = part / len(points)
    return scores


def placed_edge_scores(
    weights: Weights,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float],
    places: Sequence[Where],
    budget: int | None = None,
) -> Tensor:
    """[place, source, reader]: as `edge_scores`, over each place's tokens of all the examples."""
    scores = torch.zeros(len(places), *_table_size(weights.shape), dtype=torch.float64)
    floats = memory.gradient_floats(weights.sizes, max(len(example.clean) for example in examples))
    work = partial(_batch_scores, weights, metric, points, places=places)
    for _, part in map_batches(weights, examples, work, floats, budget):
        scores += part / len(points)
    return scores


def _table_size(shape: Shape) -> tuple[int, int]:
    return shape.logits, reader_of(shape.logits) + 1


@torch.no_grad()
def _batch_scores(
    weights: Weights,
    metric: Metric,
    points: Sequence[float],
    examples: list[Example],
    places: Sequence[Where] = (),
) -> Tensor:
    shape, layout = weights.shape, Layout(examples, weights.device, paired=True, apart=True)
    read = metric(weights, examples)
    patched = Replacer(PATCHING.name).run(weights, layout)
    clean, corrupt = ops.embed(weights, layout.clean), patched.embedded
    ends = list(accumulate(layout.live_counts, initial=0))
    groups = [layout.rows(where).at for where in places] or [
        slice(*pair) for pair in pairwise(ends)
    ]  # of rows
    scores = clean.new_zeros(len(groups), *_table_size(shape))
    changes = None
    for point in sorted(points, reverse=True):  # the clean run comes first, and gives the changes too
        with torch.enable_grad():
            embedded = torch.lerp(corrupt, clean, point).requires_grad_()
            run = list(dense.forward(weights, embedded, layout))
            value = read(run[-1].out[layout.last]).sum()
            inputs = [run[-1].out, *(x for layer in run for x in (layer.qkv, layer.mlp_in))]
            gradients = torch.autograd.grad(value, inputs)
        if changes is None:
            changes = _changes(weights, layout, patched, run if point == 1 else None)
        for readers, at_inputs in _by_reader(weights, run, gradients, slice(layout.n_live)):
            n_sources = shape.n_sources(readers[0])
            products = [
                changes[:n_sources, rows].flatten(1) @ at_inputs[:, rows].flatten(1).T for rows in groups
            ]
            scores[:, :n_sources, indices(readers, weights.device)] += torch.stack(products)
    return scores.cpu()


def _by_reader(
    weights: Weights, run: list[dense.Activations], gradients: Sequence[Tensor], live: slice
) -> Iterator[tuple[list[int], Tensor]]:
    """Readers that have the same sources, and the gradient [reader, live row, d_model] at their inputs."""
    shape = weights.shape
    at_logits, at_qkvs, at_mlps = gradients[0], gradients[1::2], gradients[2::2]
    yield [reader_of(shape.logits)], at_logits[None, live]
    for number, layer in enumerate(weights.layers):
        readers = [reader_of(node, part) for part in HEAD_PARTS for node in shape.heads(number)]
        yield readers, _to_inputs(layer.attention, run[number].attention_in[live], at_qkvs[number][:, live])
        if shape.mlps:
            yield [reader_of(shape.mlp(number))], at_mlps[number][None, live]


def _changes(
    weights: Weights, layout: Layout, patched: Replacement, clean_layers: list[dense.Activations] | None
) -> Tensor:
    """[source, live row, d_model]: each source's clean output minus its corrupt one."""
    shape, live = weights.shape, slice(layout.n_live)
    clean, corrupt = ops.embed(weights, layout.clean), patched.embedded
    changes = clean.new_empty(shape.logits, layout.n_live, weights.d_model)
    changes[INPUT] = (clean - corrupt)[live]
    runs = (clean_layers or dense.forward(weights, clean, layout), patched.layers)
    for number, (layer, ours, theirs) in enumerate(zip(weights.layers, *runs, strict=True)):
        w_out, mlp = layer.attention.w_out, shape.mlp(number)
        heads = ops.batched((ours.z - theirs.z)[:, live], w_out)
        changes[shape.head(number, 0) : mlp] = ops.with_gain(layer.attention, heads)
        if shape.mlps:
            changes[mlp] = (ours.mlp_out - theirs.mlp_out)[live]
    return changes


def _to_inputs(attention: Attention, stream: Tensor, gradients: Tensor) -> Tensor:
    """Carry each q, k and v's gradient [3 * head, row, d_head] back to its own input [..., d_model].

    Autograd would add them up, since all of them read one stream.
    """
    which = [attention.projection(kind, head) for kind in HEAD_PARTS for head in range(len(attention.w_out))]
    matrices = attention.w_qkv[indices(which, stream.device)]
    if attention.wide_norms:
        return _through_wide_norms(attention, stream, gradients, indices(which, stream.device))
    return _through_norm(attention.norm, stream, ops.batched(gradients, matrices).to(stream.dtype))


def _through_wide_norms(attention: Attention, stream: Tensor, gradients: Tensor, which: Tensor) -> Tensor:
    """A head's input moves its own q, and also the divisor, which is over every head's q of that input."""
    gradients = gradients * ops.wide_scales(attention, stream)[:, which].transpose(0, 1)
    direct = ops.batched(gradients, attention.w_qkv[which]).to(stream.dtype)
    for own, kind, norm in zip(direct.chunk(3), range(2), attention.wide_norms, strict=False):
        if norm.held:
            continue
        matrix = attention.w_qkv[attention.of_kind(kind)].flatten(0, 1).to(stream.dtype)
        whole = stream @ matrix.T
        outward = whole @ matrix * ops.inverse_rms(whole, norm.eps).square() / len(matrix)
        own -= (own * stream).sum(-1, keepdim=True) * outward
    return direct


def _through_norm(norm: Norm, stream: Tensor, gradients: Tensor) -> Tensor:
    if not norm.active:
        return gradients
    gradients *= norm.weight
    if norm.centre:
        stream = stream - stream.mean(-1, keepdim=True)
        gradients -= gradients.mean(-1, keepdim=True)
    scale = ops.inverse_rms(stream, norm.eps)
    if norm.held:
        return gradients.mul_(scale)
    unit = stream * scale
    along = torch.einsum("nrd,rd->nr", gradients, unit)[..., None] / stream.shape[-1]
    return gradients.addcmul_(along, unit, value=-1).mul_(scale)
