"""Turning a metric's spec into the function that the engine calls."""

import importlib
import sys
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuitkit.engine.metric import Metric, MetricBatch, Reading
from circuitkit.errors import InputError
from circuitkit.metrics import functions
from circuitkit.metrics.sources import MetricSource, find_source
from circuitkit.metrics.spec import MetricSpec, Reads
from circuitkit.metrics.watch import Note, Watch, forget_modules


def metric_function(spec: MetricSpec, note: Note | None = None) -> Metric:
    """`note` is told of each file that a user's metric reads, and that its key does not yet know of."""
    if spec.reads is not Reads.ANSWER:
        return partial(_reads_no_answer, spec)
    if spec.source is None:
        built_in: Metric = getattr(functions, spec.name)
        return built_in
    return partial(_users_metric, spec.name, users_function(spec, note))


def _reads_no_answer(spec: MetricSpec, batch: MetricBatch) -> Reading:
    raise InputError(f"this needs a metric of the next token, and `{spec.name}` reads {spec.reads.value}.")


def users_function(spec: MetricSpec, note: Note | None) -> Callable[..., Any]:
    assert spec.source
    function, watch = _import(spec.name, spec.source)
    known = {path: now for path, _, now in spec.source.files}

    def watched(*arguments: object) -> object:
        with watch.watching():
            values = function(*arguments)
        for path, content in watch.files.items():
            if path not in known and note:
                note(path, known.setdefault(path, content))
            elif known.get(path, content) != content:
                raise InputError(
                    f"{path}, which `{spec.name}` reads, changed while the study ran. Run it again."
                )
        return values

    return watched


def per_example(values: object, n_examples: int, name: str) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != (n_examples,):
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(
            f"the metric `{name}` returned {got} for {n_examples} examples. Return a tensor with one value "
            "for each example, not their mean."
        )
    return values


@lru_cache(maxsize=16)
def _import(name: str, source: MetricSource) -> tuple[Callable[..., Any], Watch]:
    """Import afresh: a notebook or a worker may hold an older version than the one in the cache key."""
    here = find_source(name, Path(source.root))
    if here.digest != source.digest:
        raise InputError(f"the source of the metric `{name}` changed while the study ran. Run it again.")
    other_packages = set(here.packages) - set(source.packages)
    if others := sorted(other_packages | (set(here.variables) ^ set(source.variables))):
        raise InputError(
            f"the metric `{name}` finds another {others[0].split()[0]} here than where the study was "
            "planned. Give every worker the same packages and environment variables, and run it again."
        )
    module, _, function = name.partition(":")
    forget_modules([*source.modules, *source.imports])
    for stale in source.modules:
        sys.modules.pop(stale, None)
    importlib.invalidate_caches()
    sys.path.insert(0, source.root)
    prefix = sys.pycache_prefix
    try:
        with tempfile.TemporaryDirectory() as empty, (watch := Watch(source)).watching():
            sys.pycache_prefix = empty  # a .pyc file misses an edit made within the same second
            return getattr(importlib.import_module(module), function), watch
    except (ImportError, AttributeError) as error:
        raise InputError(f"the metric `{name}` cannot be imported: {error}. Correct it.") from None
    finally:
        sys.pycache_prefix = prefix
        sys.path.remove(source.root)


def _users_metric(name: str, function: Callable[..., Any], batch: MetricBatch) -> Reading:
    examples, clean = batch.examples, batch.clean_logits()[:, None]
    lengths = torch.ones(len(examples), dtype=torch.long, device=batch.device)
    answers = [(example.correct, example.incorrect) for example in examples]
    labels: object = None
    if all(len(correct) == len(incorrect) == 1 for correct, incorrect in answers):
        labels = torch.tensor(answers, device=batch.device)[..., 0]
    elif answers[0][0]:
        labels = [tuple(torch.tensor(ids, device=batch.device) for ids in pair) for pair in answers]

    def value(logits: Tensor) -> Tensor:
        each = logits.reshape(-1, *clean.shape)
        values = [per_example(function(x, clean, lengths, labels), len(examples), name) for x in each]
        return torch.stack(values).view(logits.shape[:-1])

    return Reading(value)
