"""Reading a model that a caller holds, without changing it."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from circuitkit.engine.ops import exact_matmuls
from circuitkit.engine.weights import Weights
from circuitkit.errors import InputError
from circuitkit.models import probe
from circuitkit.models.card import Card, Processing, token_facts
from circuitkit.models.families import _native, family
from circuitkit.prompts.tokens import Tokens

_HALF = (torch.bfloat16, torch.float16)
_LIBRARIES = (
    "transformers",
    "transformer_lens",
    "accelerate",
)  # whose own hooks leave the values as they are


class _InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, widening each tensor as it is used.

    Its own rounding would be no standard: Pythia's logits are in the hundreds, where bfloat16 counts in twos.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in _HALF:
                return value.float()
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        if getattr(function, "__name__", "") not in ("__get__", "__set__"):  # such as a tensor's shape
            arguments, options = tree_map(widened, (arguments, options))
        return function(*arguments, **(options or {}))


class Borrowed(NamedTuple):
    weights: Weights
    card: Card


def name_of(model: Any) -> str:
    wrapped = getattr(model, "original_model", model)
    return getattr(wrapped, "name_or_path", None) or type(wrapped).__name__


def borrow(model: Any, tokenizer: Any = None) -> Borrowed:
    """Read a TransformerLens model, or a Hugging Face one with its tokenizer."""
    wrapped, tokenizer = (
        getattr(model, "original_model", model),
        tokenizer or getattr(model, "tokenizer", None),
    )
    if hasattr(wrapped, "peft_config"):
        raise InputError("this is a PEFT model. Pass its `merge_and_unload()`.")
    if not (hasattr(wrapped, "tok_embed") or hasattr(wrapped, "lm_head")):
        raise InputError(
            f"a {type(model).__name__} is not a TransformerLens model, or a causal language model of Hugging "
            "Face's. Load one with `TransformerBridge.boot_transformers(name)`."
        )
    if tokenizer is None:
        raise InputError("the model has no tokenizer. Pass `tokenizer`, or set `model.tokenizer`.")
    modules = {
        module: name.replace("._original_component", "")
        for whole in (wrapped, model)
        for name, module in whole.named_modules()
    }
    _check_plain_weights(modules)
    _check_no_hooks(modules)
    if hasattr(wrapped, "tok_embed"):
        weights, context = _native.read(wrapped), wrapped.cfg.n_ctx
    else:
        text = _text_part(wrapped)
        weights, context = family(text.config).read(text), text.config.max_position_embeddings
    facts = token_facts(tokenizer, len(weights.embedding), context)
    if wrapped is not model and tokenizer.init_kwargs.get("bos_token") is None:
        facts["bos"] = None  # TransformerLens lends the EOS token to a tokenizer that has no BOS
    weights = weights.to(weights.device, weights.layers[0].attention.w_out.dtype)
    tokens = probe.probe_tokens(len(weights.embedding), context)
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), exact_matmuls(), _InFloat32():
            output = model(torch.tensor([tokens], device=weights.device))
    finally:
        for module in training:
            module.training = True
    probe.check(weights, tokens, (output if isinstance(output, torch.Tensor) else output[0])[0])
    processing = None
    if getattr(model, "_weights_processed", False):
        processing = Processing.FOLDED_AND_CENTRED if weights.final_norm.centre else Processing.FOLDED
    sizes = {"head_width": weights.sizes.head_width}
    return Borrowed(
        weights, Card(weights.shape, weights.d_model, weights.d_mlp, Tokens(**facts), sizes, processing)
    )


def _text_part(model: Any) -> Any:
    """Of a model that also has a vision part, return the language model with its unembedding."""
    if not hasattr(model.base_model, "language_model"):
        return model
    config = model.config.get_text_config()
    return SimpleNamespace(model=model.base_model.language_model, lm_head=model.lm_head, config=config)


def _check_plain_weights(modules: Mapping[torch.nn.Module, str]) -> None:
    for module, name in modules.items():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            raise InputError(
                f"the weights of `{name}` are offloaded, or were never loaded. Load the model onto one "
                "device, without `device_map`, or pass its name in place of the model."
            )
        if type(module).__module__.startswith("torch.ao.") and "quantized" in type(module).__module__:
            raise InputError(f"the module `{name}` is quantised. Pass the model as it was before that.")


def _check_no_hooks(modules: Mapping[torch.nn.Module, str]) -> None:
    """Only the weights are read, and a probe cannot show that a hook changes nothing on other prompts."""

    def is_callers(function: Any) -> bool:
        while isinstance(function, partial):
            function = function.func
        return str(getattr(function, "__module__", "")).partition(".")[0] not in _LIBRARIES

    everywhere = torch.nn.modules.module
    if any(
        map(
            is_callers,
            [*everywhere._global_forward_hooks.values(), *everywhere._global_forward_pre_hooks.values()],
        )
    ):
        raise InputError(
            "torch has a forward hook on every module, which circuitkit would not run. Remove it."
        )
    for module, name in modules.items():
        own = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        own += [vars(module)["forward"]] if "forward" in vars(module) else []
        if vars(module).get("fwd_hooks") or any(map(is_callers, own)):  # the first are TransformerLens's
            raise InputError(
                f"the module `{name or type(module).__name__}` has a forward hook, which circuitkit would "
                "not run. Remove it with its handle's `remove()` or with "
                "`model.reset_hooks(including_permanent=True)`, or make its edit in the weights."
            )


def content_hash(weights: Weights) -> str:
    """Of every value and setting, so that an edit in place gives another."""
    hashed = hashlib.sha256()

    def add(part: Any) -> None:
        if isinstance(part, torch.Tensor):
            hashed.update(f"{part.dtype} {part.shape}".encode())
            hashed.update(part.detach().cpu().flatten().clone().view(torch.uint8).numpy().data)
        elif isinstance(part, tuple) or is_dataclass(part):
            for inner in part if isinstance(part, tuple) else (getattr(part, f.name) for f in fields(part)):
                add(inner)
        else:
            hashed.update(repr(part).encode())

    add(weights)
    return hashed.hexdigest()[:32]
