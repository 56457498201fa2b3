"""Loading a model through transformers, with any adapter, and with its layers where they are to rest."""

import logging
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from circuitkit.backends.general.offload import Offload, RestingWeight
from circuitkit.errors import InputError, cause_of
from circuitkit.models.architecture import layers_path
from circuitkit.models.checkpoint import Checkpoint
from circuitkit.models.configs import empty_model, model_class, read_config, source_of
from circuitkit.models.locate import Located, check_unchanged, model_file
from circuitkit.models.placement import CPU, DISK, Placement, offload_folder
from circuitkit.models.reference import check_complete, wrong_shape

# From a multimodal checkpoint's names to those of its text model.
_TEXT_PART = {r"^language_model\.(model\.|lm_head\.)": r"\1", r"^model\.(language|text)_model\.": "model."}


def load_pretrained(
    model: Located, dtype: str, device: torch.device, placement: Placement | None
) -> tuple[Any, Offload]:
    checkpoint, config = Checkpoint(model), read_config(model)
    is_spread = bool(placement and set(placement.layers) != {placement.main})
    if is_spread and (model.base or hasattr(config, "quantization_config")):
        raise InputError(
            "it does not fit on one device, and an adapter or a quantised model cannot be spread over "
            "several. Save it merged, with plain weights, or raise `max_memory`."
        )
    scratch = tempfile.TemporaryDirectory(dir=offload_folder()) if is_spread else None
    options = {
        "config": config,
        "dtype": _dtype(checkpoint, dtype),
        "device_map": _device_map(config, placement) if placement and is_spread else {"": device},
        "offload_folder": scratch and scratch.name,
        "key_mapping": _TEXT_PART if config.get_text_config() is config else None,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    }
    with _explaining_failures(), _reading_in_turn():
        module, found = model_class(config).from_pretrained(
            **source_of(model.weights), **options, output_loading_info=True, ignore_mismatched_sizes=True
        )
    check_complete(found["missing_keys"], found["unexpected_keys"])
    if found["mismatched_keys"]:
        raise wrong_shape(*min(found["mismatched_keys"]))
    if checkpoint.is_pickled:
        _unmap(module)
    if hasattr(config, "quantization_config"):
        _keep_gradients(module)
    offload = Offload(_resting(module, placement, model) if placement and is_spread else {}, device)
    if scratch:
        weakref.finalize(offload, scratch.cleanup)
    module = _adapted(module, model) if model.base else module
    check_unchanged(model)
    return module.eval().requires_grad_(False), offload


def _dtype(checkpoint: Checkpoint, asked: str) -> torch.dtype:
    """Weights that were saved in 16 bits lose nothing: they are widened as they are used."""
    if asked == "float32":
        return torch.float32
    largest = max(checkpoint.shapes, key=lambda name: torch.Size(checkpoint.shapes[name]).numel())
    return torch.float16 if checkpoint.saved_dtype(largest) == torch.float16 else torch.bfloat16


def _device_map(config: Any, placement: Placement) -> dict[str, int | str]:
    def spelled(place: str) -> int | str:
        return place if place in (CPU, DISK) else int(place.removeprefix("cuda:"))

    path = layers_path(owner := empty_model(config))
    places = {f"{path}.{number}": place for number, place in enumerate(placement.layers)}
    prefix = ""
    for step in path.split("."):  # all that is beside the way down to the layers
        beside = {*owner._modules, *owner._parameters, *owner._buffers} - {step}
        places |= {prefix + name: placement.main for name in sorted(beside)}
        owner, prefix = getattr(owner, step), f"{prefix}{step}."
    return {name: spelled(place) for name, place in places.items()}


@contextmanager
def _reading_in_turn() -> Iterator[None]:
    """transformers would map the whole checkpoint and read ahead, each of which doubles the peak memory."""
    from transformers import modeling_utils

    usual = modeling_utils.safe_open

    def unmapped(*given: Any, **named: Any) -> Any:
        return usual(*given, **named | {"backend": "pread"})

    with (
        patch.object(modeling_utils, "safe_open", unmapped),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def _unmap(module: Any) -> None:
    """Give each tensor memory of its own, since a mapped file could be overwritten under the run."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            tensor.data = tensor.data.clone()


def _keep_gradients(module: Any) -> None:
    """A quantised kernel that has no gradient would leave its share out of every score, with no error."""

    def check(part: Any, given: tuple[Any, ...], out: Any) -> None:
        is_followed = torch.is_grad_enabled() and given and getattr(given[0], "requires_grad", False)
        if is_followed and not getattr(out, "requires_grad", True):
            raise InputError(
                f"this model's quantised {type(part).__name__} has no gradient. Use the method `exact`, or "
                "plain weights."
            )

    for part in module.modules():
        if hasattr(part, "support_avx512bf16_for_cpu"):  # one such kernel, which bitsandbytes can do without
            part.support_avx512bf16_for_cpu = False
        if hasattr(part, "in_features") or hasattr(part, "num_experts"):
            part.register_forward_hook(check)


def _resting(module: Any, placement: Placement, model: Located) -> dict[int, list[RestingWeight]]:
    """Take the layers over from accelerate, whose hooks would fetch their weights at every call."""

    def read(stored: Any, name: str) -> torch.Tensor:
        check_unchanged(model)  # it may be read from the checkpoint itself
        return stored[name]

    layers, resting = module.get_submodule(layers_path(module)), dict[int, list[RestingWeight]]()
    for number, place in enumerate(placement.layers):
        if place == placement.main:
            continue
        resting[number] = []
        for part in layers[number].modules():
            part._buffers |= {
                name: x.to(torch.device(placement.main)) for name, x in part.named_buffers(recurse=False)
            }
            for name, weight in part.named_parameters(recurse=False):
                source = partial(read, part._hf_hook.weights_map, name) if weight.is_meta else weight.detach
                resting[number].append(RestingWeight(part, name, source))
    for part in module.modules():
        if hasattr(part, "_hf_hook"):
            del part.forward, part._old_forward, part._hf_hook
    return resting


def _adapted(module: Any, model: Located) -> Any:
    """The adapter is not merged, since rounding would lose much of it in bfloat16."""
    if not find_spec("peft"):
        raise InputError("an adapter needs peft. Install it: `pip install '.[adapters]'` in a checkout.")
    from peft import PeftConfig, PeftModel

    weights = model_file(model, "adapter_model.safetensors") or model_file(model, "adapter_model.bin")
    if not weights:
        raise InputError("the adapter has no adapter_model.safetensors. Save or fetch it.")
    with _explaining_failures():
        config = PeftConfig.from_pretrained(str(weights.parent))
        if config.is_prompt_learning:
            raise InputError(
                "this adapter adds tokens to each prompt, and changes no weights. Use LoRA or the like."
            )
        adapted = PeftModel(module, config)
        found = adapted.load_adapter(str(weights.parent), "default", torch_device="cpu")
    if unfitting := [*found.missing_keys, *found.unexpected_keys]:
        raise InputError(
            f"the adapter does not fit its base at `{min(unfitting)}`. Check `base_model_name_or_path`."
        )
    return adapted.get_base_model()


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """transformers' own report and progress bar are left out: what matters of them is checked here."""
    from transformers.utils import logging as their_logging

    level, shows_bar = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.ERROR)
    their_logging.disable_progress_bar()
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it warns of any offloading
    try:
        yield
    except InputError:
        raise
    except (ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(cause_of(error).split())[:300]
        raise InputError(
            f"transformers cannot load it here ({cause}). Mend that, or use another model."
        ) from None
    finally:
        their_logging.set_verbosity(level)
        if shows_bar:
            their_logging.enable_progress_bar()
