"""Loading a model for the fast back end, each tensor straight into its dtype and onto its device."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from circuitkit.backends.fast.weights import Weights
from circuitkit.engine import ENGINE_VERSION
from circuitkit.errors import InputError, at
from circuitkit.memo import remembered
from circuitkit.models import probe
from circuitkit.models.checkpoint import Checkpoint, tensor_reader
from circuitkit.models.families import family_of
from circuitkit.models.locate import Located, check_unchanged
from circuitkit.models.reference import Reference
from circuitkit.models.skeleton import ModuleData, Skeleton


def resolve_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"there is no device `{name}`: torch sees {count} GPUs. Use `cpu` or one that exists."
        )
    return device


def processor_name(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )


def load(model: Located, dtype: str, device: torch.device) -> Weights:
    """Only the first load of these weights on this device imports transformers."""
    with at(f"model {model.source}"):
        checkpoint = Checkpoint(model)
        reference = cache(lambda: Reference(model, checkpoint))

        def unchanged(value: Any) -> Any:
            check_unchanged(model)
            return value

        data = remembered(
            ["skeleton", 2, model.identity, checkpoint.layout], lambda: unchanged(reference().data())
        )
        weights = cache(lambda: unchanged(_read(data, checkpoint, getattr(torch, dtype), device)))

        def check() -> bool:
            tokens = probe.probe_tokens(
                data["config"]["vocab_size"], data["config"]["max_position_embeddings"]
            )
            expected = reference().logits(tokens)  # first, while the memory is free
            probe.check(weights(), tokens, expected)
            return True

        versions = [torch.__version__, ENGINE_VERSION, probe.VERSION]
        remembered(
            ["checked", model.identity, checkpoint.layout, dtype, processor_name(device), versions], check
        )
        return weights()


def _read(data: ModuleData, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Weights:
    model: Any = Skeleton(data["modules"], tensor_reader(checkpoint, dtype, device), device)
    model.config = SimpleNamespace(**data["config"])
    weights: Weights = family_of(model.config.model_type).read(model)
    return weights.with_packed_mlps()
