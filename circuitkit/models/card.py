"""What planning needs to know of a model: its shape and tokenizer, but no weights."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

from circuitkit.circuits.shape import Shape
from circuitkit.errors import InputError
from circuitkit.memo import remembered
from circuitkit.models.configs import empty_model, read_config
from circuitkit.models.families import family_of, why_not_fast
from circuitkit.models.locate import Located, check_unchanged, model_file
from circuitkit.prompts.tokens import Tokens

_SPECIAL_ROLES = ("bos", "eos", "pad", "sep")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "tokenizer_config.json",
    ),  # last: it marks them as whole
)


class Processing(Enum):
    """What TransformerLens's compatibility mode has done to a model that a caller holds."""

    FOLDED = "the norms' weights and the value biases are folded into the next matrix"
    FOLDED_AND_CENTRED = "that, and every output has its mean over d_model taken out"


@dataclass(frozen=True)
class Card:
    shape: Shape
    d_model: int
    d_mlp: int
    tokens: Tokens
    sizes: dict[str, int]  # for `memory`; mostly counts of parameters
    why_not_fast: str | None = None  # what the fast back end lacks for it
    processing: Processing | None = None


@lru_cache(maxsize=4)
def describe(model: Located) -> Card:
    """Only the first sight of a model imports transformers."""
    facts = remembered(["card", 6, model.identity], lambda: _read(model))
    return Card(
        Shape(*facts["shape"]),
        facts["d_model"],
        facts["d_mlp"],
        Tokens(**facts["tokens"]),
        facts["sizes"],
        facts["why_not_fast"],
    )


def token_facts(tokenizer: Any, vocab: int, context: int) -> dict[str, Any]:
    """Return the arguments of `Tokens`, from a Hugging Face tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("the model has no fast tokenizer. Save one with it, as tokenizer.json.")
    return {
        "definition": tokenizer.backend_tokenizer.to_str(),
        "bos": tokenizer.bos_token_id,
        "vocab": vocab,
        "context": context,
        "special": sorted({getattr(tokenizer, f"{role}_token_id") for role in _SPECIAL_ROLES} - {None}),
    }


def load_tokenizer(model: Located) -> Any:
    from transformers import AutoTokenizer

    # The files are fetched here: given a repository, transformers asks the hub even about a downloaded
    # model, and takes a broken download for a missing file.
    vocabularies = ("tokenizer.json", "tokenizer.model", "merges.txt")
    downloaded = any(model_file(model, name, download=False) for name in vocabularies)
    if not (downloaded and model_file(model, "tokenizer_config.json", download=False)):
        for name in _TOKENIZER_FILES:
            model_file(model, name)
    config = model_file(model, "config.json")
    assert config
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.parent, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"its tokenizer cannot be read ({cause}). Save or fetch it again.") from None
    return tokenizer


def _read(model: Located) -> dict[str, Any]:
    config = read_config(model)
    if lacking := why_not_fast(config):
        from circuitkit.models.bridging import is_parallel

        parallel = is_parallel(config)
    else:
        by_family = getattr(family_of(config.model_type), "PARALLEL", False)
        parallel = getattr(config, "use_parallel_residual", by_family)
    if len(tokenizer := load_tokenizer(model)) <= len(tokenizer.all_special_ids):
        raise InputError("it has no tokenizer files. Save the tokenizer in the model's folder.")
    check_unchanged(model)
    return {
        "why_not_fast": lacking,
        "shape": [config.num_hidden_layers, config.num_attention_heads, parallel],
        "d_model": config.hidden_size,
        "d_mlp": d_mlp_of(config),
        "tokens": token_facts(tokenizer, config.vocab_size, config.max_position_embeddings),
        "sizes": _sizes(config),
    }


def d_mlp_of(config: Any) -> int:
    sizes = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim"))
    return int(next(filter(None, sizes), 4 * config.hidden_size))


def _sizes(config: Any) -> dict[str, int]:
    import torch

    saved = config.dtype or torch.float32  # before building the model changes it
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    parameters = dict(empty_model(config).named_parameters())
    matrices = {
        name: x.numel() for name, x in parameters.items() if x.ndim > 1 and re.search(r"\.\d+\.", name)
    }
    return {
        "head_width": config.num_attention_heads * d_head,
        "saved_bytes": saved.itemsize,
        "matrices": sum(matrices.values()),
        "mlps": sum(size for name, size in matrices.items() if not re.search("attn|attention", name)),
        "others": sum(x.numel() for x in parameters.values()) - sum(matrices.values()),
    }
