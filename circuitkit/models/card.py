"""What planning needs to know of a model: its shape and tokenizer, but no weights."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError
from circuitkit.memo import remembered
from circuitkit.models.families import check_type, family
from circuitkit.models.locate import Located, check_unchanged, files_of
from circuitkit.models.quiet import quiet_libraries
from circuitkit.prompts.tokens import Tokens


@dataclass(frozen=True)
class Card:
    shape: Shape
    d_model: int
    tokens: Tokens
    sizes: dict[str, int]  # parameters: in the layers' `matrices`, in their `mlps` alone, and `others`


@lru_cache(maxsize=4)
def describe(model: Located) -> Card:
    """Only the first sight of a model imports transformers."""
    facts = remembered(["card", 2, model.identity], lambda: _read(model))
    return Card(Shape(*facts["shape"]), facts["d_model"], Tokens(**facts["tokens"]), facts["sizes"])


def token_facts(tokenizer: Any, config: Any) -> dict[str, Any]:
    """The arguments of `Tokens`, from a Hugging Face tokenizer and config."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("the model has no fast tokenizer. Save one with it, as tokenizer.json.")
    return {
        "definition": tokenizer.backend_tokenizer.to_str(),
        "bos": tokenizer.bos_token_id,
        "vocab": config.vocab_size,
        "context": config.max_position_embeddings,
    }


def _read(model: Located) -> dict[str, Any]:
    try:
        if model.commit is None:
            check_type(json.loads(Path(model.source, "config.json").read_bytes()).get("model_type"))
        from transformers import AutoConfig, AutoTokenizer

        with quiet_libraries():
            source, commit = files_of(model, with_weights=False)
            options = {"revision": commit, "trust_remote_code": False}
            config = AutoConfig.from_pretrained(source, **options)
            family(config)
            tokenizer = AutoTokenizer.from_pretrained(source, **options)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"its config or tokenizer cannot be read ({cause}). Save or fetch it again."
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError("it has no tokenizer files. Save the tokenizer in the model's folder.")
    check_unchanged(model)
    parallel = getattr(config, "use_parallel_residual", False)
    return {
        "shape": [config.num_hidden_layers, config.num_attention_heads, parallel],
        "d_model": config.hidden_size,
        "tokens": token_facts(tokenizer, config),
        "sizes": _sizes(config),
    }


def _sizes(config: Any) -> dict[str, int]:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"), quiet_libraries():
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    matrices = {
        name: x.numel() for name, x in parameters.items() if x.ndim > 1 and re.search(r"\.\d+\.", name)
    }
    return {
        "matrices": sum(matrices.values()),
        "mlps": sum(size for name, size in matrices.items() if not re.search("attn|attention", name)),
        "others": sum(x.numel() for x in parameters.values()) - sum(matrices.values()),
    }
