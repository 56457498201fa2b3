"""Writing a model anew, with only what loading reads. Its own folder may say who trained it, and where."""

import inspect
import json
import math
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from circuitkit.files import write_text
from circuitkit.models.card import load_tokenizer
from circuitkit.models.checkpoint import Checkpoint
from circuitkit.models.configs import empty_model, read_config
from circuitkit.models.families import why_not_fast
from circuitkit.models.locate import Located, check_unchanged
from circuitkit.models.reference import Reference, is_of_other_part

_OF_ANY_FAMILY = ("model_type", "dtype", "quantization_config", "per_layer_config")
SHARD_VALUES = 1 << 28  # so that no more than about 1 GB is in memory at once


def write_model(model: Located, folder: Path, chat: bool) -> None:
    """The chat template is written only for a study that uses it."""
    checkpoint, config = Checkpoint(model), read_config(model)
    if why_not_fast(config):  # transformers renames and joins such a model's tensors as it loads them
        has_others = config.get_text_config() is not config
        names = [name for name in checkpoint.shapes if has_others or not is_of_other_part(name)]
    else:
        names = list(set(Reference(model, checkpoint).keys.values()))
    named = set(re.findall(r"\w+", inspect.getsource(sys.modules[type(empty_model(config)).__module__])))
    write_text(folder / "config.json", json.dumps(_settings(config, named), indent=1))
    _write_weights(checkpoint, sorted(names), folder)
    _write_tokenizer(load_tokenizer(model), folder, chat)
    check_unchanged(model)


def _settings(config: Any, named: set[str]) -> dict[str, Any]:
    """Keep the fields of this family's config, and any other number that its code names."""
    from transformers import PreTrainedConfig

    own = {field.name for field in fields(config)} - {field.name for field in fields(PreTrainedConfig)}
    return {
        name: _settings(part, named)
        if isinstance(part := vars(config).get(name), PreTrainedConfig)
        else value
        for name, value in config.to_dict().items()
        if name in (*own, *_OF_ANY_FAMILY) or (name in named and isinstance(value, int | float))
    }


def _write_weights(checkpoint: Checkpoint, names: list[str], folder: Path) -> None:
    from safetensors.torch import save_file

    shards: dict[str, list[str]] = {}
    n_values = 0
    for name in names:
        shards.setdefault(f"model-{n_values // SHARD_VALUES}.safetensors", []).append(name)
        n_values += math.prod(checkpoint.shapes[name])
    for file, some in shards.items():
        save_file({name: checkpoint.read(name).contiguous() for name in some}, folder / file)
    places = {name: file for file, some in shards.items() for name in some}
    write_text(folder / "model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": places}))


def _write_tokenizer(tokenizer: Any, folder: Path, chat: bool) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    write_text(folder / "tokenizer.json", tokenizer.backend_tokenizer.to_str())
    write_text(folder / "tokenizer_config.json", json.dumps(settings, indent=1))
    if chat:
        write_text(folder / "chat_template.jinja", tokenizer.get_chat_template())
