"""Writing a model anew, with only what loading reads. Its own folder may say who trained it, and where."""

import json
import math
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from circuitkit.files import write_text
from circuitkit.models.card import load_tokenizer
from circuitkit.models.checkpoint import Checkpoint
from circuitkit.models.configs import read_config
from circuitkit.models.locate import Located, check_unchanged
from circuitkit.models.reference import Reference

SHARD_VALUES = 1 << 28  # so that no more than about 1 GB is in memory at once


def write_model(model: Located, folder: Path, chat: bool) -> None:
    """The chat template is written only for a study that uses it."""
    checkpoint = Checkpoint(model)
    reference = Reference(model, checkpoint)
    write_text(folder / "config.json", json.dumps(_settings(read_config(model), reference), indent=1))
    _write_weights(checkpoint, sorted(set(reference.keys.values())), folder)
    _write_tokenizer(load_tokenizer(model), folder, chat)
    check_unchanged(model)


def _settings(config: Any, reference: Reference) -> dict[str, Any]:
    """Keep the fields of this family's config, and any other number that its code names."""
    from transformers import PreTrainedConfig

    own = {field.name for field in fields(config)} - {field.name for field in fields(PreTrainedConfig)}
    named = set(re.findall(r"\w+", reference.source_code))
    return {
        name: value
        for name, value in config.to_dict().items()
        if name in (*own, "model_type", "dtype") or (name in named and isinstance(value, int | float))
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
