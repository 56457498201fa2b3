"""A model's config, and the model that it describes, without weights. Both import transformers."""

import copy
from collections.abc import Iterator
from typing import Any

from circuitkit.errors import InputError
from circuitkit.models.locate import ADAPTER, Located, model_file

NO_LIMIT = 1 << 20  # tokens, for a model whose context has no stated end


def read_config(model: Located) -> Any:
    """Read the config, or that of the text part if the checkpoint has others and that part runs alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    path = model_file(model.weights, "config.json")
    assert path
    try:
        whole = AutoConfig.from_pretrained(**source_of(model.weights))
    except Exception as error:  # noqa: BLE001 - its validators raise many kinds, and each means the same
        if "trust_remote_code" in str(error):
            raise InputError(
                "it comes with code of its own, which transformers would have to run. If you trust that "
                "code, write `model: {name: ..., trust_remote_code: true}`."
            ) from None
        raise InputError(f"its config cannot be read ({_line(error)}). Correct {path}.") from None
    config = whole.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        config = whole
    config.return_dict, config.dtype = True, config.dtype or whole.dtype
    if getattr(whole, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    config.quantization_config = getattr(whole, "quantization_config", None)
    if not config.quantization_config:
        del config.quantization_config
    config.trusts_code = model.trusts_code
    check_causal(config.get_text_config())
    return config


def source_of(model: Located) -> dict[str, Any]:
    """Say where transformers is to read the model from. Only for a model's own code may it ask the hub."""
    if model.trusts_code and model.commit:
        place = {"pretrained_model_name_or_path": model.source, "revision": model.commit}
    else:
        path = model_file(model, ADAPTER if model.base else "config.json")
        assert path
        place = {"pretrained_model_name_or_path": str(path.parent)}
    return place | {"trust_remote_code": model.trusts_code}


def check_causal(config: Any) -> None:
    """Refuse what neither back end can run, where the config shows it."""
    reasons = {
        "its attention is bidirectional": getattr(config, "use_bidirectional_attention", None)
        in (True, "all"),
        "it is an encoder with a decoder": getattr(config, "is_encoder_decoder", False),
        "each layer reads the token's own embedding beside the stream, which no edge stands for": getattr(
            config, "hidden_size_per_layer_input", 0
        ),
        "its later layers reuse the keys and values of earlier ones, which no edge stands for": getattr(
            config, "num_kv_shared_layers", 0
        ),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise InputError(f"no circuit can be scored on it: {reason}. Use another model.")


def context_of(config: Any) -> int:
    """Return the most tokens that a prompt may have."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int)), NO_LIMIT)


def rotary_settings(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the model's settings, and those of each kind of layer."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    yield from (settings, *(value for value in settings.values() if isinstance(value, dict)))


def longest_short(config: Any) -> int | None:
    """Return the length past which long rotary scaling takes its other table, if the model has that."""
    long = (settings for settings in rotary_settings(config) if settings.get("rope_type") == "longrope")
    return next((int(settings["original_max_position_embeddings"]) for settings in long), None)


def model_class(config: Any) -> Any:
    """Return the class of transformers' that builds the model."""
    import transformers

    is_whole = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_whole and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def empty_model(config: Any, buffers: bool = False) -> Any:
    """Its parameters have shapes and no values. `buffers` fills its rotary tables and masks."""
    import torch

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    hooks, trusts_code = torch.nn.modules.module, getattr(config, "trusts_code", False)
    with hooks.register_module_parameter_registration_hook(to_meta) if buffers else torch.device("meta"):
        try:
            return (
                model_class(config)
                .from_config(
                    copy.deepcopy(config),
                    dtype=torch.float32,
                    attn_implementation="eager",
                    trust_remote_code=trusts_code,
                )
                .eval()
            )
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"its config describes no causal language model ({_line(error)}). Correct config.json."
            ) from None


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
