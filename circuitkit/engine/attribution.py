"""Edge attribution patching (Syed et al. 2023) and its integrated-gradients form (Hanna et al. 2024)."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.shape import HEAD_PARTS, INPUT, reader_of
from circuitkit.engine import dense, memory, ops
from circuitkit.engine.batches import map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.metric import Metric
from circuitkit.engine.replacement import Replacement, Replacer
from circuitkit.engine.weights import Attention, Norm, Weights
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


def part_scores(
    weights: Weights,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float],
    catalog: Catalog,
    budget: int | None = None,
) -> Tensor:
    """[example, part]: for each edge, (clean - corrupt output) . d metric / d reader's input.

    Gradients are averaged over `points` on the line from the corrupt embeddings (0) to the clean (1). A
    node's score is the sum over its edges out. Of a large catalog, the scores are [place, part]: sums over
    that place's tokens in all the examples.
    """
    n_groups = len(catalog.wheres) if catalog.is_large else len(examples)
    scores = torch.zeros(n_groups, catalog.n_parts, dtype=weights.dtype)
    floats = memory.gradient_floats(weights.sizes, max(len(example.clean) for example in examples))
    work = partial(_batch_scores, weights, metric, points, catalog)
    for numbers, part in map_batches(weights, examples, work, floats, budget):
        scores[slice(None) if catalog.is_large else numbers] += part
        del part  # before the next batch makes another as large
    return scores.div_(len(points))


@torch.no_grad()
def _batch_scores(
    weights: Weights, metric: Metric, points: Sequence[float], catalog: Catalog, examples: list[Example]
) -> Tensor:
    shape, layout = weights.shape, Layout(examples, weights.device, paired=True, apart=True)
    read = metric(weights, examples)
    patched = Replacer(PATCHING.name).run(weights, layout)
    clean, corrupt = ops.embed(weights, layout.clean), patched.embedded
    groups: list[slice | Tensor] = [layout.rows(where).at for where in catalog.wheres]  # of rows
    if not catalog.is_large:
        groups = [slice(*pair) for pair in pairwise(accumulate(layout.live_counts, initial=0))]
    scores = clean.new_zeros(len(groups), catalog.n_parts)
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
        for reader, at_inputs in _by_reader(weights, run, gradients, slice(layout.n_live)):
            n_sources, first = shape.n_sources(reader), shape.edge_number(INPUT, reader)
            products = torch.stack(
                [at_inputs[:, rows].flatten(1) @ changes[:n_sources, rows].flatten(1).T for rows in groups]
            )  # [group, reader, source]
            if catalog.level == "node":
                scores[:, : n_sources - 1] += products.sum(1)[:, 1:]
            else:
                scores[:, first : first + len(at_inputs) * n_sources] += products.flatten(1)
    return scores.cpu()


def _by_reader(
    weights: Weights, run: list[dense.Activations], gradients: Sequence[Tensor], live: slice
) -> Iterator[tuple[int, Tensor]]:
    """Yield the first of some readers with the same sources, and their gradients [reader, row, d_model]."""
    shape = weights.shape
    at_logits, at_qkvs, at_mlps = gradients[0], gradients[1::2], gradients[2::2]
    yield reader_of(shape.logits), at_logits[None, live]
    for number, layer in enumerate(weights.layers):
        by_part = _to_inputs(layer.attention, run[number].attention_in[live], at_qkvs[number][:, live])
        by_head = by_part.unflatten(0, (len(HEAD_PARTS), -1)).transpose(0, 1).flatten(0, 1)
        yield reader_of(shape.head(number, 0)), by_head
        if shape.mlps:
            yield reader_of(shape.mlp(number)), at_mlps[number][None, live]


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
