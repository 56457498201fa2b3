"""Loading a model for the general back end, and checking it. Only this imports TransformerLens."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from circuitkit.backends.general.hooks import InFloat32
from circuitkit.backends.general.network import Bridged
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.errors import InputError, at, cause_of
from circuitkit.models import probe
from circuitkit.models.checkpoint import Checkpoint
from circuitkit.models.configs import empty_model
from circuitkit.models.locate import Located, check_unchanged
from circuitkit.models.reference import Reference


def is_parallel(config: Any) -> bool:
    """Say whether each MLP reads the stream from before its layer's heads. No weights are loaded."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    architecture = type(empty_model(config)).__name__
    with _refusing():
        settings = build_bridge_config_from_hf(config, architecture, "model", torch.float32)
        return bool(ArchitectureAdapterFactory.select_architecture_adapter(settings).cfg.parallel_attn_mlp)


def load_bridged(model: Located, dtype: str, device: torch.device) -> Bridged:
    with at(f"model {model.source}"):
        module = Reference(model, Checkpoint(model)).filled(getattr(torch, dtype), device)
        check_unchanged(model)
        return bridged(module)


def sharing_weights(module: Any) -> Any:
    """Copy a caller's model without copying its tensors. The bridge changes the modules that it wraps."""
    shared = {id(x): torch.nn.Parameter(x.detach(), requires_grad=False) for x in module.parameters()}
    return copy.deepcopy(module, shared | {id(x): x for x in module.buffers()}).eval()


def bridged(module: Any) -> Bridged:
    """Wrap a Hugging Face model in place, or take a bridge as it is. It must then give its own logits.

    `boot_transformers` is not used: it installs packages for some checkpoints.
    """
    own = getattr(module, "original_model", module)
    table = own.get_input_embeddings().weight
    tokens = probe.probe_tokens(len(table), own.config.get_text_config().max_position_embeddings)
    with torch.no_grad(), exact_matmuls(), InFloat32():  # before the bridge has put its own attention in
        expected = own(torch.tensor([tokens], device=table.device), use_cache=False).logits[0]
    with _refusing():
        network = Bridged(_wrapped(module) if module is own else module)
        probe.check(network, tokens, expected)
        probe.check(network, tokens[: len(tokens) // 2], expected[: len(tokens) // 2], wired=True)
    return network


def _wrapped(module: Any) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    for name, part in module.named_modules():
        if name.endswith("query_key_value") and part.bias is None:  # the bridge cannot split it without one
            part.bias = torch.nn.Parameter(part.weight.new_zeros(len(part.weight)))
    module.set_attn_implementation("eager")
    bridge = build_bridge_from_module(module, type(module).__name__, hf_config=module.config)
    module.requires_grad_(False)
    return bridge.requires_grad_(False)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        AssertionError,
        AttributeError,
        KeyError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = " ".join(cause_of(error).split())[:200]
        raise InputError(f"the general back end cannot run it ({reason}). Use another model.") from None
