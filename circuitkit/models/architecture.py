"""Which of a model's modules has which role, read from TransformerLens's adapter for its architecture.

No weights are needed. The adapter names most modules. transformers' usual names fill in those that it leaves
out: experts, and the insides of linear attention and state-space layers.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from circuitkit.backends.general.measuring import widths_of_linear
from circuitkit.backends.general.modules import DescribedLayer, LayerModules, ModelModules, bare
from circuitkit.circuits.shape import LayerShape
from circuitkit.circuits.units import MlpUnits
from circuitkit.errors import InputError, cause_of
from circuitkit.models.configs import empty_model, longest_short

Paths = dict[str, str]  # from a role to the path of its module, within a layer

# Models whose layers have the same modules as another's. The bridge has no adapter for the first, and
# those of the others need torchvision, for a part that no circuit uses.
_SAME_AS = {
    "Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM",
    "Glm4vForConditionalGeneration": "Glm4ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen3VLForConditionalGeneration": "Qwen3ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3MoeForCausalLM",
}
# The adapter's names for a layer's parts.
_MIXERS = ("attn", "linear_attn", "mixer", "mamba", "conv", "time_mix")
_MLPS = ("mlp", "moe", "mixer", "shared_mlp", "channel_mix")
# For each role: the adapter's names for it, and then transformers' usual ones.
_OF_LAYER = {"ln1": ("ln1", "norm"), "ln1_post": ("ln1_post",), "ln2": ("ln2",), "ln2_post": ("ln2_post",)}
_OF_MIXER = {
    **{name: (name, f"{name}_proj") for name in "qkv"},
    **{name: (name,) for name in ("qkv", "q_norm", "k_norm")},
    "head_gate": ("gate",),
    "o": ("o", "out", "output", "out_proj", "o_proj", "linear_out"),
}
_OF_DENSE = {
    "up": ("in", "dense_in", "up_proj", "gate_up_proj", "input_linear"),
    "gate": ("dense_gate", "gate", "gate_proj"),
    "down": ("out", "dense_out", "down_proj"),
}
_OF_MIXTURE = {
    "experts": ("experts",),
    "shared": ("shared_experts", "shared_expert"),
    "shared_gate": ("shared_expert_gate",),
}


def adapter_for(model: Any) -> Any:
    from transformer_lens.factories.architecture_adapter_factory import (
        SUPPORTED_ARCHITECTURES,
        ArchitectureAdapterFactory,
    )
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    known = {name.casefold(): name for name in SUPPORTED_ARCHITECTURES}
    name = type(model).__name__
    if not (architecture := known.get(_SAME_AS.get(name, name).casefold())):
        raise ValueError(f"TransformerLens's bridge has no adapter for {name}")
    settings = build_bridge_config_from_hf(model.config, architecture, "model", torch.float32)
    adapter = ArchitectureAdapterFactory.select_architecture_adapter(settings)
    if name in _SAME_AS and _at(model, "model.language_model"):
        for part in adapter.component_mapping.values():
            part.name = part.name.replace("model.", "model.language_model.", 1)
    return adapter


def layers_path(model: Any) -> str:
    return str(adapter_for(model).component_mapping["blocks"].name)


def wrapped(model: Any) -> ModelModules:
    """Put the bridge's hook points around each module that has a role, in place.

    Only the bridge's plain component is used. Its others compute attention with code of their own, and copy
    fused weights when they wrap them, which an offloaded, quantised or adapted model does not allow.
    """
    adapter = adapter_for(model)
    parts = adapter.component_mapping
    if lacking := [name for name in ("embed", "blocks", "ln_final", "unembed") if name not in parts]:
        needed = {"blocks": "single stack of layers", "ln_final": "norm after its last layer"}
        raise ValueError(f"it has no {needed.get(lacking[0], lacking[0])}")
    whole = {name: _wrap(model, parts[name].name) for name in ("embed", "ln_final", "unembed")}
    layers = []
    for number, block in enumerate(_at(model, parts["blocks"].name)):
        paths = _paths(block, parts["blocks"])
        has_qkv = _has_qkv(block, paths)
        inner_first = sorted(paths, key=lambda role: -paths[role].count("."))
        modules = {role: _wrap(block, paths[role]) for role in inner_first}
        own = LayerModules(_wrap(model, f"{parts['blocks'].name}.{number}"), **modules)
        layers.append(_described(own, has_qkv, adapter.cfg.n_heads))
    is_fused = any(layer.shape.has_qkv and layer.modules.qkv and not layer.modules.q for layer in layers)
    return ModelModules(
        model,
        has_position_table="pos_embed" in parts,
        layers=layers,
        parallel=bool(adapter.cfg.parallel_attn_mlp),
        fused_columns=_fused_columns(model.config, parts["blocks"]) if is_fused else (),
        longest_short=longest_short(model.config),
        **whole,
    )


def _at(owner: Any, path: str) -> Any:
    """Return the module at a path, or None."""
    found = reduce(lambda module, name: getattr(module, name, None), filter(None, path.split(".")), owner)
    return found if isinstance(found, torch.nn.Module) and not isinstance(found, torch.nn.Identity) else None


def _wrap(owner: Any, path: str) -> Any:
    from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

    if (module := _at(owner, path)) is None:
        raise ValueError(f"it has no module `{path}`, where TransformerLens expects one")
    if isinstance(module, GeneralizedComponent):  # the caller's model is a bridge already
        return module
    component, (parent, _, name) = GeneralizedComponent(path), path.rpartition(".")
    component.set_original_component(module)
    setattr(_at(owner, parent), name, component)
    return component


def _find(block: Any, start: str | None, part: Any, roles: Mapping[str, Iterable[str]]) -> Paths:
    """Find some roles among the modules under `start`, which the adapter describes as `part`."""
    found, named = {}, {name: one.name for name, one in part.submodules.items()}
    for role, names in roles.items():
        paths = (".".join(filter(None, (start, named.get(name) or name))) for name in names)
        if path := next((path for path in paths if _at(block, path)), None):
            found[role] = path
    return found


def _paths(block: Any, layer: Any) -> Paths:
    def present(names: Iterable[str]) -> list[Any]:
        parts = (layer.submodules[name] for name in names if name in layer.submodules)
        return [part for part in parts if _at(block, part.name or "")]

    paths = _find(block, None, layer, _OF_LAYER)
    if paths.keys() == {"ln2", "ln2_post"}:  # a norm that is before the MLP only in a hybrid's other layers
        paths["ln1_post"] = paths.pop("ln2")
    mixers = [{"mixer": x.name} | _find(block, x.name, x, _OF_MIXER) for x in present(_MIXERS)]
    mixers = [found for found in mixers if "o" in found]
    if len(mixers) > 1:
        raise ValueError("a layer has attention and a state-space mixer side by side")
    mlps = [part for part in present(_MLPS) if not (mixers and part.name == mixers[0]["mixer"])]
    if not mixers and any(part not in mlps for part in present(_MIXERS)):
        raise ValueError("its heads have no single output projection")
    if not (mixers or mlps):
        raise ValueError("it has a layer of a kind that TransformerLens does not describe")
    return paths | (mixers[0] if mixers else {}) | (_mlp_paths(block, layer, mlps) if mlps else {})


def _mlp_paths(block: Any, layer: Any, parts: list[Any]) -> Paths:
    """A dense MLP that runs beside the experts is their shared expert."""
    first, *others = parts
    mixture = _find(block, first.name, first, _OF_MIXTURE)
    if "experts" not in mixture and (beside := _find(block, None, layer, _OF_MIXTURE)):
        mixture, others = beside, parts
    if "experts" not in mixture:
        return _find(block, first.name, first, _OF_DENSE)
    if (
        len(inspect.signature(bare(_at(block, mixture["experts"])).forward).parameters) < 3
    ):  # it is given no routing
        return {"mlp": first.name}
    return mixture | ({"shared": others[0].name} if others else {})


def _has_qkv(block: Any, paths: Paths) -> bool:
    """Any other weights, such as a norm across the heads' z, would tie each head to its neighbours."""
    if not ({*"qkv"} <= paths.keys() or "qkv" in paths):
        return False
    known = {bare(_at(block, path)) for path in paths.values()}
    children = map(bare, bare(_at(block, paths["mixer"])).children())
    return all(child in known or next(child.parameters(), None) is None for child in children)


def _described(own: LayerModules, has_qkv: bool, usual_heads: int) -> DescribedLayer:
    width = widths_of_linear(own.o)[0] if own.o else 0
    n_heads = width and _n_heads(bare(own.mixer), width, usual_heads if has_qkv else 1)
    if own.experts:
        units = MlpUnits(0, bare(own.experts).num_experts, bool(own.shared))
    else:
        units = MlpUnits(widths_of_linear(own.down)[0] if own.down else 0)
    shape = LayerShape(n_heads, has_qkv or not n_heads, bool(own.down or own.experts or own.mlp))
    return DescribedLayer(own, shape, width // n_heads if n_heads else 1, units)


def _n_heads(mixer: Any, width: int, otherwise: int) -> int:
    """`width` is that of all of its heads' z."""

    def first_of(*names: str) -> int | None:
        return next((x for name in names if isinstance(x := getattr(mixer, name, None), int)), None)

    d_head = first_of("v_head_dim", "head_dim", "head_size")
    return first_of("num_v_heads", "num_heads", "n_heads") or (width // d_head if d_head else otherwise)


def _fused_columns(config: Any, layer: Any) -> list[Tensor]:
    """Let the adapter split a projection whose every output is its own number."""
    part = layer.submodules["attn"]
    attention = _at(empty_model(config), f"{layer.name}.0.{part.name}")
    fused = _at(attention, part.submodules["qkv"].name)
    n_in, n_out = widths_of_linear(fused)
    numbers = torch.arange(n_out, dtype=torch.float32)
    weight = numbers.expand(n_in, -1) if hasattr(fused, "nf") else numbers[:, None].expand(-1, n_in)
    fused.weight, fused.bias = torch.nn.Parameter(weight.contiguous()), torch.nn.Parameter(0 * numbers)
    with torch.no_grad():
        return [one(torch.eye(1, n_in))[0].long() for one in part.split_qkv_matrix(attention)]


@contextmanager
def refusing() -> Iterator[None]:
    """A model that is not wired as expected fails with any of these, deep inside its own code."""
    try:
        yield
    except InputError:
        raise
    except (
        AssertionError,
        AttributeError,
        ImportError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = " ".join((str(error) if type(error) is ValueError else cause_of(error)).split())[:200]
        raise InputError(f"the general back end cannot run it: {reason}. Use another model.") from None
