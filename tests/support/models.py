"""Tiny random models of each family, with every norm, bias and rotary setting off its default."""

import random
from functools import cache
from itertools import permutations

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from circuitkit.models.families import _native, family_of
from circuitkit.prompts.example import Example
from tests.support.lab import PROMPTS, read_csv

GPT2 = "openai-community/gpt2"
# Tests that load pretrained weights go to one process, so that only one such model is in memory.
pretrained = pytest.mark.xdist_group("pretrained")
VOCAB = 61

_SIZES = {"num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 24, "max_position_embeddings": 64}
_LLAMA = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 40, "rms_norm_eps": 1e-3}
_LAYERS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = {**_LLAMA, **_LAYERS, "query_pre_attn_scalar": 5, "final_logit_softcapping": 4.0}


def _rope(base, kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_NEOX = {"intermediate_size": 40, **_rope(50.0, partial_rotary_factor=0.67)}
_YARN = _rope(90.0, "yarn", factor=4.0, original_max_position_embeddings=16)
_BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
}
CONFIGS = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 1e-3}),
    "pythia": ("gpt_neox", _NEOX),
    "neox-serial": ("gpt_neox", {**_NEOX, "use_parallel_residual": False, "attention_bias": False}),
    "llama": ("llama", {**_LLAMA, "attention_bias": True, "mlp_bias": True, **_rope(70.0)}),
    "llama3": ("llama", {**_LLAMA, **_rope(500.0, "llama3", factor=8.0, **_LLAMA3)}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 4, **_rope(30.0)}),
    "qwen2": ("qwen2", {**_LLAMA, **_LAYERS, "use_sliding_window": True, **_rope(40.0)}),
    "qwen3": ("qwen3", {**_LLAMA, "num_key_value_heads": 1, **_YARN}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, **_rope(60.0)}),
    "gemma3": ("gemma3_text", {**_GEMMA, "rope_parameters": _BY_LAYER}),
    "gemma1": ("gemma", {**_LLAMA, **_rope(45.0)}),
    "gptj": ("gptj", {"rotary_dim": 4, "layer_norm_epsilon": 1e-3}),
    "neo": ("gpt_neo", {"attention_types": [[["local", "global", "local"], 1]], "window_size": 3}),
    "opt": ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 24}),
    "phi3": ("phi3", {**_LLAMA, "sliding_window": 4, **_rope(35.0, partial_rotary_factor=0.5)}),
    "olmo2": ("olmo2", {**_LLAMA, **_rope(55.0)}),
}


# Families that the fast back end does not know.
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
OTHER_CONFIGS = {
    "smollm3": ("smollm3", {**_LLAMA, "no_rope_layer_interval": 2}),
    "granite": ("granite", {**_LLAMA, **_MULTIPLIERS}),
    "phi": ("phi", {"intermediate_size": 40, "hidden_size": 32}),
    "starcoder2": ("starcoder2", {**_LLAMA, "sliding_window": 4}),
    "cohere": ("cohere", {**_LLAMA, "logit_scale": 0.5}),
}

# TransformerLens's own models.
_NATIVE = {"n_layers": 3, "n_heads": 4, "d_model": 24, "d_head": 6, "d_mlp": 40, "n_ctx": 64}
NATIVE = {
    "attn-only": {"attn_only": True, "normalization_type": "LNPre"},
    "solu": {"act_fn": "solu_ln", "final_rms": True, "output_logits_soft_cap": 5.0},
    "native-rotary": {
        **{"act_fn": "silu", "gated_mlp": True, "normalization_type": "RMS", "n_key_value_heads": 2},
        **{
            "positional_embedding_type": "rotary",
            "rotary_dim": 4,
            "rotary_base": 30,
            "attn_scores_soft_cap": 3.0,
        },
    },
}
FAMILIES = [*CONFIGS, *NATIVE]


def native_config(name, vocab=VOCAB):
    from transformer_lens.config import TransformerBridgeConfig

    return TransformerBridgeConfig(**_NATIVE | NATIVE[name], d_vocab=vocab)


def random_model(name, vocab=VOCAB, seed=0, **changes):
    kind, settings = (CONFIGS | OTHER_CONFIGS)[name]
    tokens = {"vocab_size": vocab, "bos_token_id": vocab - 1, "eos_token_id": vocab - 1, "pad_token_id": None}
    sizes = _SIZES | ({"num_layers": 3} if kind == "gpt_neo" else {})
    config = AutoConfig.for_model(kind, **sizes | tokens | settings | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    return randomized(model)


def randomized(model):
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=0.25)
    return model


@cache
def tiny(name):
    """A float64 Hugging Face model, and the engine's weights for it."""
    if name in NATIVE:
        from transformer_lens.model_bridge.sources.native.model import NativeModel

        torch.manual_seed(0)
        model = randomized(NativeModel(native_config(name))).double()
        return model, _native.read(model).to(torch.device("cpu"), torch.float64)
    model = random_model(name).double()
    return model, family_of(model.config.model_type).read(model).to(torch.device("cpu"), torch.float64)


@cache
def gpt2_tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@cache
def small_tokenizer():
    """It has a token for each word of the lab's prompts, and loads in a moment."""
    texts = [text for row in read_csv(PROMPTS) for text in row.values()]
    return gpt2_tokenizer().train_new_from_iterator(texts, 1000, show_progress=False)


def save_model(folder, name="gpt2", seed=0, tokenizer=None, **changes):
    tokenizer = tokenizer or small_tokenizer()
    random_model(name, len(tokenizer), seed, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def telling_prompts(folder, n):
    """Pairs with answers chosen so that a random model prefers the correct one on the clean prompt."""
    model, rng, rows = (
        AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False),
        random.Random(0),
        [],
    )
    names = ["Tom", "Amy", "Ben", "Eve", "Sam", "Kate", "Paul", "Mary", "Jack", "Anna", "Mark", "Bob", "Lisa"]
    tokenizer = gpt2_tokenizer()
    for number, (a, b) in enumerate(rng.sample(list(permutations(names, 2)), n)):
        c, d = rng.sample(sorted(set(names) - {a, b}), 2)
        texts = [f"When {a} met {b}, it was {a}", f"When {c} met {d}, it was {d}"]
        clean, corrupt = (model(torch.tensor([[50256, *tokenizer.encode(x)]])).logits[0, -1] for x in texts)
        likely = clean.topk(10).indices
        answers = {
            "correct_idx": int(likely[(clean - corrupt)[likely].argmax()]),
            "incorrect_idx": int((clean - corrupt).argmin()),
        }
        rows.append(
            {"clean": texts[0], "corrupt": texts[1], **answers, "side": "ab"[number % 2], "pos_S1": 1}
        )
    return rows


def random_examples(n=5, seed=0):
    """Pairs of mixed lengths, in two groups. Some share a prefix, and they first differ at any token."""
    rng, examples = random.Random(seed), []
    for row in range(n):
        length = (6, 8, 6, 5)[row % 4]
        clean = [VOCAB - 1, rng.randrange(2), *(rng.randrange(VOCAB - 1) for _ in range(length - 2))]
        same = rng.randrange(1, length)
        corrupt = clean[:same] + [(token + rng.randrange(2)) % (VOCAB - 1) for token in clean[same:]]
        corrupt[same] = (clean[same] + 1) % (VOCAB - 1)
        answers = [(token,) for token in rng.sample(range(VOCAB), 2)]
        positions = {"s": rng.randrange(3)}
        examples.append(Example(tuple(clean), tuple(corrupt), *answers, row, 1, positions, "ab"[row % 2]))
    return examples
