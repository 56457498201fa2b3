"""Hugging Face's own model, with no weights: to match a checkpoint against, and to check the engine by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch

from circuitkit.errors import InputError
from circuitkit.models.checkpoint import Checkpoint
from circuitkit.models.configs import empty_model, read_config
from circuitkit.models.locate import Located
from circuitkit.models.skeleton import ModuleData, describe_module

# What older checkpoints saved of tables and masks that the model works out for itself.
_HARMLESS = re.compile(r".*(\.(attn|attention)\.(bias|masked_bias)|inv_freq|causal_mask|(cos|sin)_cached)")
_OTHER_PARTS = re.compile(r"(model\.)?(\w*(vision|audio)\w*|visual|multi_modal_projector|connector|mtp)\.")
_OLD_NAMES = {
    "embed_out.": "lm_head.",
    "language_model.": "",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
}


def check_complete(missing: Collection[str], unused: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks some of the model's tensors, or has layers that the model lacks."""
    if missing:
        raise InputError(
            f"its checkpoint lacks {len(missing)} tensors, such as `{min(missing)}`, which would be drawn "
            "at random. Use a complete causal language model."
        )
    of_layers = (key for key in unused if re.search(r"\.\d+\.|lm_head", key))
    if extra := [key for key in of_layers if not (_HARMLESS.fullmatch(key) or is_of_other_part(key))]:
        raise InputError(
            f"its checkpoint has {len(extra)} tensors that its config leaves unused, such as `{min(extra)}`. "
            "Correct config.json, or save the model again without them."
        )


def is_of_other_part(key: str) -> bool:
    """Say whether a tensor is of a part for images, for sound or for guessing further tokens."""
    return bool(_OTHER_PARTS.match(key))


def wrong_shape(key: str, saved: Iterable[int], wanted: Iterable[int]) -> InputError:
    return InputError(
        f"`{key}` has the shape {[*saved]}, and its config asks for {[*wanted]}. Correct config.json."
    )


class Reference:
    def __init__(self, model: Located, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = empty_model(read_config(model), buffers=True), checkpoint
        self.keys = self._match()

    def data(self) -> ModuleData:
        config = self._model.config
        settings = config.to_dict() | {alias: getattr(config, alias) for alias in config.attribute_map}
        plain = {name: x for name, x in settings.items() if isinstance(x, int | float | str | None)}
        return {"modules": describe_module(self._model, self.keys), "config": plain}

    def _match(self) -> dict[str, str]:
        """Return each parameter's name in the checkpoint. Tied ones share one, even if they are saved
        twice.
        """
        shapes, base = self._checkpoint.shapes, f"{self._model.base_model_prefix}."
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        keys, unused = {}, []
        for key in shapes:
            spellings = [
                key,
                base + key,
                *(new + key.removeprefix(old) for old, new in _OLD_NAMES.items() if key.startswith(old)),
            ]
            if name := next((name for name in spellings if name in parameters), None):
                keys[name] = key
            else:
                unused.append(key)
        tied: dict[int, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            tied[id(parameter)] += [keys[name]] if name in keys else []
        check_complete([name for name, parameter in parameters.items() if not tied[id(parameter)]], unused)
        for name, parameter in parameters.items():
            first = tied[id(parameter)][0]
            if name not in keys or (keys[name] != first and self._checkpoint.are_equal(first, keys[name])):
                keys[name] = first
        for name, key in sorted(keys.items()):
            if shapes[key] != (wanted := list(parameters[name].shape)):
                raise wrong_shape(key, shapes[key], wanted)
        return keys

    @torch.no_grad()
    def logits(self, tokens: tuple[int, ...]) -> torch.Tensor:
        """Return [position, vocab], in float32 on the CPU.

        A module has its weights only while it runs, and a large table or matrix a part at a time.
        """
        for name, module in self._model.named_modules():
            prefix = f"{name}." if name else ""
            keys = {own: self.keys[prefix + own] for own, x in module._parameters.items() if x is not None}
            if keys:
                module.forward = partial(self._forward, module, module.forward, keys)
        return self._model(torch.tensor([tokens]), use_cache=False).logits[0]

    def _forward(self, module: Any, forward: Any, keys: dict[str, str], *given: Any, **named: Any) -> Any:
        parts: list[slice | None] = [None]
        if isinstance(module, torch.nn.Linear):
            parts = [*self._checkpoint.parts(keys["weight"])]
        elif module is self._model.get_input_embeddings():
            parts, module.padding_idx = [slice(0, int(given[0].max()) + 1)], None  # a probe's ids are low
        outputs, empty = [], dict(module._parameters)
        for rows in parts:
            module._parameters |= {own: self._checkpoint.read(key, rows).float() for own, key in keys.items()}
            outputs.append(forward(*given, **named))
            module._parameters |= empty
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
