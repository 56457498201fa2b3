"""Reading a model that a caller holds, without changing it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from circuitkit.backends.fast.weights import Weights
from circuitkit.backends.general.hooks import InFloat32
from circuitkit.engine.matmuls import exact_matmuls
from circuitkit.engine.network import Network
from circuitkit.errors import InputError
from circuitkit.models import probe
from circuitkit.models.bridging import bridged
from circuitkit.models.card import Card, Processing, token_facts
from circuitkit.models.configs import check_causal, context_of
from circuitkit.models.families import _native, backend_for, family_of, why_not_fast
from circuitkit.prompts.tokens import Tokens

_LIBRARIES = (
    "transformers",
    "transformer_lens",
    "accelerate",
)  # whose own hooks leave the values as they are


class Borrowed(NamedTuple):
    network: Network
    card: Card
    content: object  # all that decides what it computes, for `content_hash`


def name_of(model: Any) -> str:
    wrapped = getattr(model, "original_model", model)
    return getattr(wrapped, "name_or_path", None) or type(wrapped).__name__


def borrow(model: Any, tokenizer: Any = None, backend: str = "auto") -> Borrowed:
    """Read a TransformerLens model, or a Hugging Face one with its tokenizer."""
    wrapped, tokenizer = (
        getattr(model, "original_model", model),
        tokenizer or getattr(model, "tokenizer", None),
    )
    if hasattr(wrapped, "peft_config"):
        raise InputError("this is a PEFT model. Pass its `merge_and_unload()`, or the adapter's folder.")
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
    weights, context, lacking = _read(wrapped)
    network: Network
    if backend_for(backend, lacking) == "fast":
        assert weights
        network = _checked(weights, model, context, modules)
    elif hasattr(wrapped, "tok_embed"):
        raise InputError("the general back end takes Hugging Face's models, and bridges of them.")
    else:
        network = bridged(wrapped)
    facts = token_facts(tokenizer, network.sizes.vocab, context)
    if wrapped is not model and tokenizer.init_kwargs.get("bos_token") is None:
        facts["bos"] = None  # TransformerLens lends the EOS token to a tokenizer that has no BOS
    processing, sizes = None, network.sizes
    if getattr(model, "_weights_processed", False):
        processing = Processing.FOLDED_AND_CENTRED if network.final_norm.centre else Processing.FOLDED
    counts = {"head_width": sizes.head_width}
    widths = [layer.attention.n_heads * layer.attention.d_head for layer in network.layers]
    card = Card(
        sizes.shape, sizes.d_model, network.d_mlp, widths, Tokens(**facts), counts, lacking, processing
    )
    return Borrowed(
        network, card, weights or (wrapped.config.to_json_string(), *wrapped.state_dict().values())
    )


def _read(model: Any) -> tuple[Weights | None, int, str | None]:
    """Return its weights for the fast back end, the length of its context, and what that back end lacks."""
    if hasattr(model, "tok_embed"):
        weights, context = _native.read(model), model.cfg.n_ctx
    else:
        text = _text_part(model)
        context = context_of(text.config)
        check_causal(text.config)
        if lacking := why_not_fast(text.config):
            return None, context, lacking
        weights = family_of(text.config.model_type).read(text)
    return weights.to(weights.device, weights.layers[0].attention.w_out.dtype), context, None


def _checked(weights: Weights, model: Any, context: int, modules: Iterable[torch.nn.Module]) -> Weights:
    tokens = probe.probe_tokens(len(weights.embedding), context)
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), exact_matmuls(), InFloat32():
            output = model(torch.tensor([tokens], device=weights.device))
    finally:
        for module in training:
            module.training = True
    probe.check(weights, tokens, (output if isinstance(output, torch.Tensor) else output[0])[0])
    return weights


def _text_part(model: Any) -> Any:
    """From a model that also has a vision part, return the language model with its unembedding."""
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


def content_hash(content: object) -> str:
    """Hash every value and setting, so that an edit in place gives another hash."""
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

    add(content)
    return hashed.hexdigest()[:32]
