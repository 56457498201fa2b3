"""Edge attribution patching (Syed et al. 2023) and its integrated-gradients form (Hanna et al. 2024)."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.shape import INPUT, reader_of
from circuitkit.engine import dense, memory
from circuitkit.engine.batches import map_batches
from circuitkit.engine.components import Activations
from circuitkit.engine.layout import Layout
from circuitkit.engine.metric import Metric, reader
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacement, Replacer
from circuitkit.interventions import PATCHING
from circuitkit.prompts.example import Example


def part_scores(
    model: Network,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float],
    catalog: Catalog,
    budget: int | None = None,
) -> Tensor:
    """Return [example, part]: for each edge, (clean - corrupt output) . d metric / d reader's input.

    Gradients are averaged over `points` on the line from the corrupt embeddings (0) to the clean (1). A
    node's score is the sum over its edges out. Of a large catalog, the scores are [place, part]: sums over
    that place's tokens in all the examples.
    """
    n_groups = len(catalog.wheres) if catalog.is_large else len(examples)
    scores = torch.zeros(n_groups, catalog.n_parts, dtype=model.dtype)
    floats = memory.gradient_floats(model.sizes, max(len(example.clean) for example in examples))
    work = partial(_batch_scores, model, metric, points, catalog)
    for numbers, part in map_batches(model, examples, work, floats, budget):
        scores[slice(None) if catalog.is_large else numbers] += part
        del part  # before the next batch makes another as large
    return scores.div_(len(points))


@torch.no_grad()
def _batch_scores(
    model: Network, metric: Metric, points: Sequence[float], catalog: Catalog, examples: list[Example]
) -> Tensor:
    shape, layout = model.shape, Replacer(PATCHING.name).lay_out(examples, model, apart=True)
    read = reader(model, metric, examples)
    patched = Replacer(PATCHING.name).run(model, layout)
    clean, corrupt = model.embed(layout.clean), patched.embedded
    groups: list[slice | Tensor] = [layout.rows(where).at for where in catalog.wheres]  # of rows
    if not catalog.is_large:
        groups = [slice(*pair) for pair in pairwise(accumulate(layout.live_counts, initial=0))]
    scores = clean.new_zeros(len(groups), catalog.n_parts)
    changes = None
    for point in sorted(points, reverse=True):  # the clean run comes first, and gives the changes too
        with torch.enable_grad():
            embedded = torch.lerp(corrupt, clean, point).requires_grad_()
            run = list(dense.forward(model, embedded, layout, wired=True))
            value = read(run[-1].out[layout.last]).sum()
            inputs = [
                run[-1].out,
                *(x for layer in run for x in (layer.attention.after_readers(layer), layer.mlp_in)),
            ]
            gradients = torch.autograd.grad(value, inputs, allow_unused=True)  # a layer may lack either part
        if changes is None:
            changes = _changes(model, layout, patched, run if point == 1 else None)
        for first_reader, at_inputs in _by_reader(model, run, gradients, layout):
            n_sources, first = shape.n_sources(first_reader), shape.edge_number(INPUT, first_reader)
            products = torch.stack(
                [at_inputs[:, rows].flatten(1) @ changes[:n_sources, rows].flatten(1).T for rows in groups]
            )  # [group, reader, source]
            if catalog.level == "node":
                scores[:, : n_sources - 1] += products.sum(1)[:, 1:]
            else:
                scores[:, first : first + len(at_inputs) * n_sources] += products.flatten(1)
    return scores.cpu()


def _by_reader(
    model: Network, run: list[Activations], gradients: Sequence[Tensor], layout: Layout
) -> Iterator[tuple[int, Tensor]]:
    """Yield the first of some readers with the same sources, and their gradients [reader, row, d_model]."""
    shape, live = model.shape, slice(layout.n_live)
    at_logits, at_heads, at_mlps = gradients[0], gradients[1::2], gradients[2::2]
    yield reader_of(shape.logits), at_logits[None, live]
    for number, seen in enumerate(run):
        if heads := shape.heads(number):
            yield reader_of(heads[0]), seen.attention.reader_gradients(seen, at_heads[number], layout)
        if shape.has_mlp(number):
            yield reader_of(shape.mlp(number)), at_mlps[number][None, live]


def _changes(
    model: Network, layout: Layout, patched: Replacement, clean_layers: list[Activations] | None
) -> Tensor:
    """Return [source, live row, d_model]: each source's clean output minus its corrupt one."""
    shape, live = model.shape, slice(layout.n_live)
    clean, corrupt = model.embed(layout.clean), patched.embedded
    changes = clean.new_empty(shape.logits, layout.n_live, model.d_model)
    changes[INPUT] = (clean - corrupt)[live]
    runs = (clean_layers or dense.forward(model, clean, layout), patched.layers)
    for number, (layer, ours, theirs) in enumerate(zip(model.layers, *runs, strict=True)):
        mlp = shape.mlp(number)
        if heads := shape.heads(number):
            changes[heads.start : mlp] = layer.attention.head_outputs((ours.z - theirs.z)[:, live])
        if shape.has_mlp(number):
            changes[mlp] = (ours.mlp_out - theirs.mlp_out)[live]
    return changes
