"""What planning needs to know of a model: its shape and tokenizer, but no weights."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

from circuitkit.circuits.shape import LayerShape, Shape
from circuitkit.circuits.units import MlpUnits, MlpWidths, widths_of
from circuitkit.errors import InputError
from circuitkit.memo import remembered
from circuitkit.models.configs import context_of, empty_model, read_config, source_of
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
    d_mlp: MlpWidths
    head_widths: Sequence[int]  # of each layer's heads, side by side
    tokens: Tokens
    sizes: dict[str, int]  # for `memory`; mostly counts of parameters
    why_not_fast: str | None = None  # what the fast back end lacks for it
    processing: Processing | None = None
    layer_parameters: Sequence[int] = ()  # how many each layer has

    @property
    def has_plain_layers(self) -> bool:
        """Say whether it has only attention and dense MLPs."""
        is_dense = isinstance(self.d_mlp, int) or all(units.n_neurons for units in self.d_mlp)
        return is_dense and not self.shape.irregular


@lru_cache(maxsize=4)
def describe(model: Located) -> Card:
    """Only the first sight of a model imports transformers."""
    facts = remembered(["card", 8, model.identity], lambda: _read(model))
    return Card(
        Shape.of(facts["layers"], facts["parallel"]),
        facts["d_model"],
        widths_of(facts["units"]),
        facts["head_widths"],
        Tokens(**facts["tokens"]),
        facts["sizes"],
        facts["why_not_fast"],
        layer_parameters=facts["layer_parameters"],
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
        "eos": tokenizer.eos_token_id,
    }


def load_tokenizer(model: Located) -> Any:
    from transformers import AutoTokenizer

    # The files are fetched here: given a repository, transformers asks the hub even about a downloaded
    # model, and takes a broken download for a missing file.
    vocabularies = ("tokenizer.json", "tokenizer.model", "merges.txt")
    if model.base and not any(model_file(model, name) for name in vocabularies):
        return load_tokenizer(model.base)
    downloaded = any(model_file(model, name, download=False) for name in vocabularies)
    if not (downloaded and model_file(model, "tokenizer_config.json", download=False)):
        for name in _TOKENIZER_FILES:
            model_file(model, name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(**source_of(model))
    except Exception as error:  # noqa: BLE001 - the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"its tokenizer cannot be read ({cause}). Save or fetch it again.") from None
    return tokenizer


def _read(model: Located) -> dict[str, Any]:
    config = read_config(model)
    text, lacking = config.get_text_config(), "a PEFT adapter" if model.base else why_not_fast(config)
    sizes, layer_parameters = _sizes(config)
    facts = _layers_by_bridge(config) if lacking else _layers_by_family(config)
    if len(tokenizer := load_tokenizer(model)) <= len(tokenizer.all_special_ids):
        raise InputError("it has no tokenizer files. Save the tokenizer in the model's folder.")
    check_unchanged(model)
    return facts | {
        "why_not_fast": lacking,
        "d_model": text.hidden_size,
        "tokens": token_facts(tokenizer, text.vocab_size, context_of(config)),
        "sizes": sizes | {"head_width": max(facts["head_widths"])},
        "layer_parameters": layer_parameters,
    }


def _layers_by_family(config: Any) -> dict[str, Any]:
    n_layers, n_heads = config.num_hidden_layers, config.num_attention_heads
    d_head = getattr(config, "head_dim", None) or config.hidden_size // n_heads
    by_family = getattr(family_of(config.model_type), "PARALLEL", False)
    return {
        "layers": [LayerShape(n_heads)] * n_layers,
        "units": [MlpUnits(d_mlp_of(config))] * n_layers,
        "parallel": getattr(config, "use_parallel_residual", by_family),
        "head_widths": [n_heads * d_head] * n_layers,
    }


def _layers_by_bridge(config: Any) -> dict[str, Any]:
    from circuitkit.models.architecture import refusing, wrapped

    with refusing():
        modules = wrapped(empty_model(config))
    return {
        "layers": [layer.shape for layer in modules.layers],
        "units": [layer.units for layer in modules.layers],
        "parallel": modules.parallel,
        "head_widths": [layer.shape.n_heads * layer.d_head for layer in modules.layers],
    }


def d_mlp_of(config: Any) -> int:
    sizes = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim"))
    return int(next(filter(None, sizes), 4 * config.hidden_size))


def _sizes(config: Any) -> tuple[dict[str, int], list[int]]:
    """Count the model's parameters by their kind, and by layer."""
    from circuitkit.models.reference import is_of_other_part

    sizes, by_layer = Counter[str](), Counter[int]()
    for name, parameter in empty_model(config).named_parameters():
        layer, count = re.search(r"\.(\d+)\.", name), parameter.numel()
        if layer and not is_of_other_part(name):
            by_layer[int(layer[1])] += count
        else:
            sizes["outside_layers"] += count
        is_matrix = layer and parameter.ndim > 1
        sizes["matrices" if is_matrix else "others"] += count
        sizes["mlps"] += count if is_matrix and not re.search("attn|attention|experts", name) else 0
    saved_bytes = config.dtype.itemsize if config.dtype else 4
    return {"matrices": 0, **sizes, "saved_bytes": saved_bytes}, [
        by_layer[layer] for layer in sorted(by_layer)
    ]
