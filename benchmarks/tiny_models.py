"""A tiny random model of any type that transformers has. Its windows and chunks are a few tokens long."""

import copy
import dataclasses
from typing import Any

import torch

N_LAYERS = 4
# A config takes those of these that it has a field for.
_SIZES = {
    **dict.fromkeys(
        ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "lru_width", "out_hidden_size"), 32
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"), N_LAYERS),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), 4),
    **dict.fromkeys(
        ("intermediate_size", "ffn_dim", "intermediate_size_mlp", "shared_intermediate_size"), 48
    ),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
        16,
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 6),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts"), 2),
    **dict.fromkeys(
        ("n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace", "num_dense_layers"),
        1,
    ),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "context_length"), 64),
    **dict.fromkeys(("sliding_window", "window_size", "attention_chunk_size", "attention_window_size"), 3),
    **dict.fromkeys(
        ("head_dim", "v_head_dim", "kv_channels", "linear_key_head_dim", "linear_value_head_dim"), 8
    ),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 4),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 12),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"), 4),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "n_mamba_heads"), 4),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 16),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 2),
    "linear_num_value_heads": 4,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 4}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_GEMMA4 = {"hidden_size_per_layer_input": 0, "pad_token_id": 0, "global_head_dim": 16}
_OWN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "minicpm3", "youtu"), _LATENT
    ),
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    "gemma3n_text": {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 64},
    **{name: {"pad_token_id": 0} for name in ("modernbert-decoder", "emu3_text_model")},
    **dict.fromkeys(("qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text", "glm4v_text"), _THREE_AXES),
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": {"pad_token_id": 0, "global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
}


def tiny_config(model_type: str, vocab: int, **changes: Any) -> Any:
    """The `changes` are to a multimodal model's text part."""
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]
    if "text_config" in kind.sub_configs:
        usual = kind()
        parts = {name: _shrunk(type(part), {}) for name in kind.sub_configs if (part := getattr(usual, name))}
        return kind(**parts | {"text_config": tiny_config(usual.text_config.model_type, vocab, **changes)})
    tokens = {"vocab_size": vocab, "bos_token_id": vocab - 1, "eos_token_id": vocab - 1, "pad_token_id": None}
    return _shrunk(kind, tokens | _OWN.get(model_type, {}) | changes)


def _shrunk(kind: Any, settings: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: size for name, size in _SIZES.items() if name in names} | copy.deepcopy(settings))


def tiny_model(model_type: str, vocab: int, seed: int = 0, **changes: Any) -> Any:
    """Every norm, bias and stored multiplier is moved off its default, so that a mistake in one shows."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config = tiny_config(model_type, vocab, **changes)
    torch.manual_seed(seed)
    kind = AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.3, 0.9)
        elif tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=0.2)
    return model
