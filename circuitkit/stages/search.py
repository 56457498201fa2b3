"""Discovery: scoring every edge or node, and finding the size at which a circuit reaches a target."""

import json
from bisect import bisect_left
from functools import cache

from circuitkit.circuits import derived
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.graph import Graph
from circuitkit.engine.attribution import edge_scores
from circuitkit.engine.replacement import Intervention
from circuitkit.engine.scoring import score_baselines, score_circuits
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.files import write_text
from circuitkit.metrics.custom import metric_function
from circuitkit.stages.jobs import Job, Search, Target
from circuitkit.stages.progress import Advance, no_progress


def score_graph(weights: Weights, job: Search, advance: Advance) -> None:
    """A positive score means that keeping the edge or node helps the metric."""
    scores = _measured(weights, job, advance) if job.method == "exact" else _attributed(weights, job, advance)
    sign = -1 if job.context.metric.lower_is_better else 1
    signed = {name: sign * score for name, score in scores.items()}
    graph = Graph(scores=signed, shape=weights.shape, d_model=weights.d_model)
    graph.to_json(job.context.folder.path("graphs", job.key))


def _attributed(weights: Weights, job: Search, advance: Advance) -> dict[str, float]:
    shape, context, steps = weights.shape, job.context, job.steps or 1
    points = [step / steps for step in range(1, steps + 1)]
    scores = edge_scores(
        weights, job.examples, metric_function(context.metric), points, context.budget, advance
    )
    if job.nodes:  # patching a node is patching every edge out of it
        return dict(zip(shape.node_names[1:-1], scores.sum(1)[1:].tolist(), strict=True))
    table = scores.tolist()
    return {shape.edge_name(source, reader): table[source][reader] for source, reader in shape.all_edges()}


def _measured(weights: Weights, job: Search, advance: Advance) -> dict[str, float]:
    shape, whole = weights.shape, full(weights.shape)
    circuits = [whole, *(derived.without(whole, node) for node in range(1, shape.logits))]
    done = 0

    def advance_by_examples(n_values: int) -> None:
        nonlocal done
        advance((done + n_values) // len(circuits) - done // len(circuits))
        done += n_values

    intact, *patched = _patched(weights, job, circuits, advance_by_examples)
    return {name: intact - value for name, value in zip(shape.node_names[1:-1], patched, strict=True)}


def _patched(
    weights: Weights, job: Job, circuits: list[Circuit], advance: Advance = no_progress
) -> list[float]:
    metric, budget = metric_function(job.context.metric), job.context.budget
    values = score_circuits(
        weights, job.examples, circuits, Intervention("patching"), metric, budget, advance
    )
    return values.double().mean(1).tolist()


def find_size(weights: Weights, job: Target, advance: Advance) -> None:
    """Double the size until it reaches the target, then bisect. F is not monotone, so a smaller may exist."""
    context = job.context
    graph = read_graph(context.folder.path("graphs", job.graph))
    baselines = score_baselines(weights, job.examples, metric_function(context.metric), context.budget)
    clean, corrupt = baselines.double().mean(1).tolist()
    if not abs(clean - corrupt) >= 1e-6:
        raise InputError(
            f"{context.task}: the clean and corrupt prompts score {clean:.4g} and {corrupt:.4g}, so no "
            "circuit has a faithfulness to aim at. Use prompts that differ in the behaviour."
        )

    @cache
    def faithfulness(size: int) -> float:
        selected = graph.greedy(size) if job.greedy else graph.top_n(size)
        [value] = _patched(weights, job, [selected.fit(weights.shape, weights.d_model)])
        return float((value - corrupt) / (clean - corrupt))

    def reaches(size: int) -> bool:
        return size == len(graph.scores) or faithfulness(size) >= job.faithfulness

    low, high = 0, 1
    while not reaches(high):
        low, high = high + 1, min(2 * high, len(graph.scores))
    size = low + bisect_left(range(low, high), True, key=reaches)
    write_text(
        context.folder.path("graphs", job.key), json.dumps({"size": size, "faithfulness": faithfulness(size)})
    )
    advance(job.size)
