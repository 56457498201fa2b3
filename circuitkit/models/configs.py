"""A model's config, and the model that it describes, without weights. Both import transformers."""

from typing import Any

from circuitkit.errors import InputError
from circuitkit.models.families import why_not_fast
from circuitkit.models.locate import Located, model_file


def read_config(model: Located) -> Any:
    """Read the config, or that of the text part if the checkpoint also has a vision part."""
    path = model_file(model, "config.json")
    assert path
    try:
        from transformers import AutoConfig

        whole = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - its validators raise many kinds, and each means the same
        raise InputError(f"its config cannot be read ({_line(error)}). Correct {path}.") from None
    config = whole.get_text_config()
    config.return_dict, config.dtype = True, config.dtype or whole.dtype
    config.quantization_config = getattr(whole, "quantization_config", None)
    if not config.quantization_config:
        del config.quantization_config
    needed = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")
    if lacking := [name for name in needed if not isinstance(getattr(config, name, None), int)]:
        raise InputError(
            f"models of type {config.model_type!r} have no `{lacking[0]}`, and are not supported."
        )
    why_not_fast(config)
    return config


def empty_model(config: Any, buffers: bool = False) -> Any:
    """Its parameters have shapes and no values. `buffers` fills its rotary tables and masks."""
    import torch
    from transformers import AutoModelForCausalLM

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    hooks = torch.nn.modules.module
    with hooks.register_module_parameter_registration_hook(to_meta) if buffers else torch.device("meta"):
        try:
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager"
            ).eval()
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"its config describes no model ({_line(error)}). Correct config.json."
            ) from None


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
