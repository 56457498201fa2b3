"""Doing a job on this process's model. This is where a run first imports torch."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow
import torch
from safetensors.torch import save

from circuitkit.engine.means import compute_means
from circuitkit.engine.scoring import score_baselines
from circuitkit.engine.weights import Weights
from circuitkit.files import atomic
from circuitkit.metrics.custom import metric_function
from circuitkit.models.resident import is_resident, resident
from circuitkit.planning.models import Model
from circuitkit.stages import scores, search
from circuitkit.stages.jobs import Baselines, Job, MeanActivations
from circuitkit.stages.progress import Advance, no_progress, progress_bar
from circuitkit.store import schemas


def load_model(model: Model, device: str | None, quiet: bool) -> None:
    if not is_resident(model.located, model.entry.dtype, device):
        with progress_bar(f"{model.label}: loading", None, quiet):
            resident(model.located, model.entry.dtype, device)


def compute(job: Job, advance: Advance = no_progress) -> str:
    """Returns the name of the device that did it."""
    context = job.context
    weights = resident(context.located, context.dtype, context.device)
    _STAGES[job.stage](weights, job, advance)
    device = weights.device
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def _baselines(weights: Weights, job: Baselines, advance: Advance) -> None:
    context = job.context
    values = score_baselines(weights, job.examples, metric_function(context.metric), context.budget, advance)
    table = pyarrow.table(
        [[example.row for example in job.examples], *values.tolist()], schemas.BASELINES.names
    )
    schemas.write_table(context.folder.path("baselines", job.key), table.cast(schemas.BASELINES))


def _means(weights: Weights, job: MeanActivations, advance: Advance) -> None:
    means = compute_means(weights, job.examples, job.context.budget)
    with atomic(job.context.folder.path("cache/means", job.key)) as temporary:
        temporary.write_bytes(save({"table": means.table.cpu()}, {"groups": json.dumps(means.groups)}))
    advance(job.size)


_STAGES: dict[str, Callable[[Weights, Any, Advance], None]] = {
    "baselines": _baselines,
    "means": _means,
    "scores": scores.score,
    "discovery": search.score_graph,
    "target": search.find_size,
}
