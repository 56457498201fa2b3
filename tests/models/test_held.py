"""A model that a caller holds is read whole, or refused by name."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from circuitkit import Graph, InputError, Pipeline
from circuitkit.models.borrowed import borrow
from tests.support.lab import HEADS
from tests.support.models import random_model, save_model, small_tokenizer


def late(module, given, out):
    """It changes nothing on the probe's tokens."""
    return torch.cat([out[:, :30], 2 * out[:, 30:]], 1)


@pytest.fixture
def model():
    return random_model("gpt2", len(small_tokenizer()))


@pytest.mark.parametrize(
    "attach",
    [
        lambda model: model.transformer.h[1].mlp.register_forward_hook(late),
        lambda model: model.transformer.h[1].mlp.register_forward_pre_hook(lambda module, given: given),
        lambda model: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ],
)
def test_a_hook_is_refused_wherever_it_acts(model, attach):
    model(torch.tensor([[1, 2]]), output_hidden_states=True)  # after this, transformers has hooks of its own
    with attach(model), pytest.raises(InputError, match="forward hook"):
        borrow(model, small_tokenizer())
    assert borrow(model, small_tokenizer()).card.shape.n_layers == 3


def test_a_hook_of_transformer_lens_is_refused(lab):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(str(lab.model), device="cpu")
    hooks = [("blocks.1.hook_mlp_out", lambda x, hook: late(None, None, x))]
    with model.hooks(hooks), pytest.raises(InputError, match=r"1\.mlp.* has a forward hook"):
        borrow(model)
    assert borrow(model).card.processing is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_offloaded_and_quantised_models_are_refused(model, tmp_path):
    from accelerate import disk_offload

    llama = random_model("llama", len(small_tokenizer()))
    with pytest.raises(InputError, match="is quantised"):
        borrow(torch.ao.quantization.quantize_dynamic(llama, {torch.nn.Linear}), small_tokenizer())
    with pytest.raises(InputError, match="are offloaded"):
        borrow(disk_offload(model, tmp_path), small_tokenizer())


def test_the_text_part_of_a_multimodal_gemma(lab):
    text = AutoModelForCausalLM.from_pretrained(
        save_model(lab.folder / "text", "gemma3", final_logit_softcapping=None)
    )
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), 8) | {"image_size": 32}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1}
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    held, saved = (
        Pipeline(model, "prompts.csv", **keys).score(Graph(**HEADS), "zero").faithfulness
        for model, keys in ((whole, {"tokenizer": small_tokenizer()}), ("./text", {}))
    )
    assert held == pytest.approx(saved, abs=1e-5)


@pytest.mark.parametrize("name", ["gemma1", "llama"])
def test_an_activation_that_transformers_ignores_is_ignored(name):
    model = random_model(name, len(small_tokenizer()), hidden_act="silu", hidden_activation="gelu")
    assert borrow(model, small_tokenizer()).network.layers[0].mlp.activation == "silu"
