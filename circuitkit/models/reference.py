"""Hugging Face's own model, with no weights: to match a checkpoint against, and to check the engine by."""

import inspect
import re
import sys
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from circuitkit.errors import InputError
from circuitkit.models.checkpoint import Checkpoint, tensor_reader
from circuitkit.models.configs import empty_model, read_config
from circuitkit.models.locate import Located
from circuitkit.models.skeleton import ModuleData, describe_module

# What older checkpoints saved of tables and masks that the model works out for itself.
_HARMLESS = re.compile(r".*(\.(attn|attention)\.(bias|masked_bias)|inv_freq|causal_mask|(cos|sin)_cached)")
_OTHER_PARTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_OLD_NAMES = {"embed_out.": "lm_head.", "language_model.": "", "model.language_model.": "model."}


class Reference:
    def __init__(self, model: Located, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = empty_model(read_config(model), buffers=True), checkpoint
        self.keys = self._match()

    @property
    def source_code(self) -> str:
        """Return the text of transformers' module for this model."""
        return inspect.getsource(sys.modules[type(self._model).__module__])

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
            elif re.search(r"\.\d+\.|lm_head", key) and not (
                _HARMLESS.fullmatch(key) or _OTHER_PARTS.match(key)
            ):
                unused.append(key)
        tied: dict[int, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            tied[id(parameter)] += [keys[name]] if name in keys else []
        if missing := sorted(name for name, parameter in parameters.items() if not tied[id(parameter)]):
            raise InputError(
                f"its checkpoint lacks {len(missing)} tensors, such as `{missing[0]}`, which would be drawn "
                "at random. Use a complete causal language model."
            )
        if unused:
            raise InputError(
                f"its checkpoint has {len(unused)} tensors that its config leaves unused, such as "
                f"`{min(unused)}`. "
                "Correct config.json, or save the model again without them."
            )
        for name, parameter in parameters.items():
            first = tied[id(parameter)][0]
            if name not in keys or (keys[name] != first and self._checkpoint.are_equal(first, keys[name])):
                keys[name] = first
        for name, key in sorted(keys.items()):
            if shapes[key] != (wanted := list(parameters[name].shape)):
                raise InputError(
                    f"`{key}` has the shape {shapes[key]}, and its config asks for {wanted}. Correct "
                    "config.json."
                )
        return keys

    def filled(self, dtype: torch.dtype, device: torch.device) -> Any:
        """Return the model with its weights, each in the precision that the fast back end gives it."""
        read = tensor_reader(self._checkpoint, dtype, device)
        tensors = {key: torch.nn.Parameter(read(key), requires_grad=False) for key in set(self.keys.values())}
        for name, key in self.keys.items():
            owner, _, own = name.rpartition(".")
            setattr(self._model.get_submodule(owner), own, tensors[key])
        return self._model.to(device)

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
