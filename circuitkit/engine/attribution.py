"""Edge attribution patching (Syed et al. 2023) and its integrated-gradients form (Hanna et al. 2024)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from circuitkit.engine import dense, ops
from circuitkit.engine.batches import layer_floats, map_batches
from circuitkit.engine.layout import Layout, indices
from circuitkit.engine.scoring import Metric
from circuitkit.engine.weights import Attention, Norm, Weights
from circuitkit.prompts.example import Example


def edge_scores(
    weights: Weights,
    examples: Sequence[Example],
    metric: Metric,
    points: Sequence[float] = (1.0,),
    budget: int | None = None,
    advance: Callable[[int], None] = lambda n_examples: None,
) -> Tensor:
    """[source, reader]: the mean over examples of (clean - corrupt output) . d metric / d reader's input.

    Gradients are averaged over `points` on the line from the corrupt embeddings (0) to the clean (1).
    """
    shape = weights.shape
    total = torch.zeros(shape.logits, 3 * shape.logits + 1, dtype=torch.float64)
    vectors = shape.logits + 9 * shape.n_heads
    held = vectors * weights.d_model + shape.n_layers * (4 * layer_floats(weights) + 2 * weights.d_mlp)
    for numbers, part in map_batches(
        weights, examples, lambda batch: _batch_scores(weights, batch, metric, points), held, budget
    ):
        total += part
        advance(len(numbers))
    return total / (len(examples) * len(points))


@torch.no_grad()
def _batch_scores(
    weights: Weights, examples: list[Example], metric: Metric, points: Sequence[float]
) -> Tensor:
    shape, layout = weights.shape, Layout(examples, weights.device, paired=True)
    read = metric(weights, examples)
    clean, corrupt = ops.embed(weights, layout.clean), ops.embed(weights, layout.corrupt)
    scores = clean.new_zeros(shape.logits, 3 * shape.logits + 1)
    changes = None

    def add(readers: slice | Tensor, node: int, gradients: Tensor) -> None:
        assert changes is not None
        seen = shape.n_visible(node)
        scores[:seen, readers] += changes[:seen] @ gradients.flatten(1).T

    live = slice(layout.n_live)
    for point in sorted(points, reverse=True):
        with torch.enable_grad():
            embedded = torch.lerp(corrupt, clean, point).requires_grad_()
            layers = list(dense.forward(weights, embedded, layout))
            inputs = [layers[-1].out, *(x for layer in layers for x in (layer.qkv, layer.mlp_in))]
            final, *gradients = torch.autograd.grad(read(layers[-1].out[layout.last]).sum(), inputs)
        if changes is None:
            changes = _changes(weights, layout, layers if point == 1 else None)
        add(slice(3 * shape.logits, None), shape.logits, final[None, live])
        for number, (block, layer) in enumerate(zip(weights.blocks, layers, strict=True)):
            heads, mlp = shape.heads(number), shape.mlp(number)
            readers = indices([3 * node + kind for kind in range(3) for node in heads], weights.device)
            at_inputs = _to_inputs(block.attention, layer.attention_in[live], gradients[2 * number][:, live])
            add(readers, heads[0], at_inputs)
            add(slice(3 * mlp, 3 * mlp + 1), mlp, gradients[2 * number + 1][None, live])
    return scores.cpu()


def _changes(weights: Weights, layout: Layout, clean_layers: list[dense.Layer] | None) -> Tensor:
    """[source, live row * d_model]: each source's clean output minus its corrupt one."""
    shape, live = weights.shape, slice(layout.n_live)
    clean, corrupt = ops.embed(weights, layout.clean), ops.embed(weights, layout.corrupt)
    changes = clean.new_empty(shape.logits, layout.n_live, weights.d_model)
    changes[0] = (clean - corrupt)[live]
    runs = (clean_layers or dense.forward(weights, clean, layout), dense.forward(weights, corrupt, layout))
    for number, (block, ours, theirs) in enumerate(zip(weights.blocks, *runs, strict=True)):
        w_out, mlp = block.attention.w_out, shape.mlp(number)
        heads = ops.batched((ours.z - theirs.z)[:, live], w_out)
        changes[shape.head(number, 0) : mlp] = ops.with_gain(block.attention, heads)
        changes[mlp] = (ours.mlp_out - theirs.mlp_out)[live]
    return changes.flatten(1)


def _to_inputs(attention: Attention, stream: Tensor, gradients: Tensor) -> Tensor:
    """Carry each q, k and v's gradient [3 * head, row, d_head] back to its own input [..., d_model].

    Autograd would add them up, since all of them read one stream.
    """
    which = [attention.projection(kind, head) for kind in range(3) for head in range(len(attention.w_out))]
    matrices = attention.w_qkv[indices(which, stream.device)]
    return _through_norm(attention.norm, stream, ops.batched(gradients, matrices).to(stream.dtype))


def _through_norm(norm: Norm, stream: Tensor, gradients: Tensor) -> Tensor:
    gradients *= norm.weight
    if norm.centre:
        stream = stream - stream.mean(-1, keepdim=True)
        gradients -= gradients.mean(-1, keepdim=True)
    scale = ops.inverse_rms(stream, norm.eps)
    unit = stream * scale
    along = torch.einsum("nrd,rd->nr", gradients, unit)[..., None] / stream.shape[-1]
    return gradients.addcmul_(along, unit, value=-1).mul_(scale)
