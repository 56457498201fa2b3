"""Each family through TransformerLens from a folder, and the models that must be refused."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from circuitkit import InputError
from circuitkit.models import checkpoint
from circuitkit.models.families import gpt2, supported
from circuitkit.models.load import load
from circuitkit.models.locate import locate
from tests.support.models import CONFIGS, GPT2, gpt2_tokenizer, save_model


def test_every_family_has_a_tiny_model():
    assert sorted({"gemma3", *(kind for kind, _ in CONFIGS.values())}) == supported()


def test_the_text_part_of_a_multimodal_gemma(lab):
    text = AutoModelForCausalLM.from_pretrained(save_model(lab.folder / "text", "gemma3"))
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder := save_model(lab.folder / "whole", "gemma3"))
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gemma3"
    lab.run(model=["text", "whole"], interventions="zero")
    assert lab.values("model = 'whole'") == lab.values("model = 'text'")


def test_a_model_that_cannot_fit_is_refused_before_it_loads(lab):
    edit_config(save_model(lab.folder / "model", "llama"), intermediate_size=10**10)
    assert (
        "A run needs about 8,468,6" in lab.cli("check", lab.study(model="model")).out
    )  # 3 x 74 x 4e10 bytes
    with pytest.raises(InputError, match=r"needs about 8,468,6.. MB of weights.* and c\w+ has"):
        lab.run()


def test_a_later_load_needs_no_self_check(lab, monkeypatch):
    located = locate(str(save_model(lab.folder / "model", "llama", seed=21)), None, lab.folder)
    first = load(located, "bfloat16", torch.device("cpu"))
    monkeypatch.setattr("circuitkit.models.load.Reference", None)
    again = load(located, "bfloat16", torch.device("cpu"))
    assert torch.equal(again.layers[0].mlp.up.weight, first.layers[0].mlp.up.weight)
    assert (again.layers[0].mlp.up.weight.dtype, again.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(TypeError, match="not callable"):
        load(located, "float32", torch.device("cpu"))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_full_circuit_is_the_saved_model(lab, name):
    folder = save_model(lab.folder / "model", name)
    lab.write("full.txt", " ".join(f"m{i} {i}.0 {i}.1 {i}.2 {i}.3" for i in range(3)))
    lab.run(model="model", circuits="full.txt", interventions="zero")
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    examples = lab.plan().settings[0].examples
    logits = [model(torch.tensor([example.clean])).logits[0, -1] for example in examples]
    expected = [float(x[e.correct] - x[e.incorrect]) for x, e in zip(logits, examples, strict=True)]
    assert lab.values() == pytest.approx(expected, abs=1e-4)


def test_a_half_precision_checkpoint_runs_in_float32(lab):
    model = AutoModelForCausalLM.from_pretrained(save_model(lab.folder / "half", "llama")).bfloat16()
    model.save_pretrained(lab.folder / "half")
    model.float().save_pretrained(save_model(lab.folder / "whole", "llama"))
    lab.run(model=["half", "whole"], interventions="zero")
    assert lab.values("model = 'half'") == lab.values("model = 'whole'")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}},
            "'dynamic'",
        ),
        ("llama", {"hidden_act": "mish"}, "the activation 'mish'"),
    ],
)
def test_a_feature_that_the_engine_lacks_is_refused_by_name(lab, name, changes, message):
    save_model(lab.folder / "model", name, **changes)
    with pytest.raises(InputError, match=f"does not handle.*{message}"):
        lab.plan(model={"name": "model", "backend": "fast"})


def test_a_model_that_reads_later_tokens_is_refused(lab):
    save_model(lab.folder / "model", "gemma3", use_bidirectional_attention=True)
    with pytest.raises(InputError, match="its attention is bidirectional"):
        lab.plan(model={"name": "model"})


def test_a_model_that_disagrees_on_the_probe_is_refused(lab, monkeypatch):
    save_model(lab.folder / "model", seed=7)
    read = gpt2.read
    monkeypatch.setattr(gpt2, "read", lambda model: replace(read(model), embedding_scale=1.1))
    outcome = lab.cli("run", lab.study(model="model"))
    assert outcome.status == 2
    assert "differ from the model's own" in outcome.err
    assert not lab.store.exists()


def test_a_checkpoint_that_is_incomplete_or_cut_short_is_refused(lab):
    path = save_model(lab.folder / "model", seed=8) / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if "h.1.mlp.c_fc" not in name}, path)
    with pytest.raises(InputError, match="lacks 2 tensors"):
        lab.run(model="model")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="weights cannot be read"):
        lab.run()


def test_aliases_and_revisions_name_the_same_weights(tmp_path):
    model = locate(GPT2, None, tmp_path)
    assert locate("gpt2", None, tmp_path) == locate("gpt2-small", model.commit, tmp_path) == model
    assert locate("pythia-70m", "main", tmp_path).source == "EleutherAI/pythia-70m"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


FAULTS = {
    r"leaves unused, such as `model.layers.0.self_attn.k_proj.bias`": lambda f: edit_config(
        f, attention_bias=False
    ),
    r"leaves unused, such as `model.layers.2": lambda f: edit_config(f, num_hidden_layers=2),
    r"has the shape \[24, 40\], and its config asks for \[24, 48\]": lambda f: edit_config(
        f, intermediate_size=48
    ),
    r"config cannot be read.*hidden_size": lambda f: edit_config(f, hidden_size="wide"),
    r"pytorch_model.bin.*cut short": lambda f: os.truncate(as_bin(f), 5000),
    r"Git LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    r"names no base model": lambda f: (f / "config.json").rename(f / "adapter_config.json"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_checkpoint_that_does_not_match_its_config_is_refused(lab, message):
    FAULTS[message](save_model(lab.folder / "model", "llama"))
    with pytest.raises(InputError, match=message):
        lab.run(model="model", circuits=[])


def test_other_ways_to_save_a_model_give_the_same_values(lab):
    folders = [save_model(lab.folder / name) for name in ("plain", "pickled", "old", "shards")]
    as_bin(folders[1])
    old = {
        name.removeprefix("transformer."): x
        for name, x in load_file(folders[2] / "model.safetensors").items()
    }
    save_file(old | {"h.0.attn.masked_bias": torch.tensor(-1e4)}, folders[2] / "model.safetensors")
    edit_config(folders[2], return_dict=False)
    (folders[3] / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(folders[0]).save_pretrained(folders[3], max_shard_size="40KB")
    lab.run(model=[folder.name for folder in folders], interventions="zero")
    assert lab.values() == lab.values("model = 'plain'") * 4


def test_a_folder_that_is_overwritten_is_never_stored_under_its_old_key(lab):
    save_model(lab.folder / "model", seed=11)
    plan = lab.plan(model="model")
    save_model(lab.folder / "model", seed=12)
    with pytest.raises(InputError, match="changed while the study ran"):
        load(plan.models[0].located, "float32", torch.device("cpu"))
    weights = load(lab.plan().models[0].located, "float32", torch.device("cpu"))
    before = weights.embedding.clone()
    with (lab.folder / "model/model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert torch.equal(weights.embedding, before)


@pytest.mark.parametrize("same", [True, False])
def test_tied_weights_that_are_saved_twice_load_once(lab, same):
    path = save_model(lab.folder / "model", seed=13) / "model.safetensors"
    saved = load_file(path)
    saved["lm_head.weight"] = saved["transformer.wte.weight"] * (1 if same else 2)
    save_file(saved, path)
    weights = load(locate("model", None, lab.folder), "float32", torch.device("cpu"))
    assert (weights.embedding.data_ptr() == weights.unembedding.weight.data_ptr()) == same
    assert torch.equal(weights.unembedding.weight, saved["lm_head.weight"])


@pytest.mark.parametrize("pickled", [False, True])
def test_a_large_table_passes_through_main_memory_in_parts(lab, monkeypatch, pickled):
    """On a GPU, main memory holds only what is on its way. The probe's ids reach 2,000 of these 50,257."""
    folder = save_model(lab.folder / "model", "gptj", seed=14, tokenizer=gpt2_tokenizer())
    expected, read, sizes = load_file(folder / "model.safetensors"), checkpoint.Checkpoint.read, []
    if pickled:
        as_bin(folder)

    def noting(*arguments):
        sizes.append((tensor := read(*arguments)).numel())
        return tensor

    monkeypatch.setattr(checkpoint, "PART_VALUES", 2000 * 24, raising=False)
    monkeypatch.setattr(checkpoint.Checkpoint, "read", noting)
    weights = load(locate("model", None, lab.folder), "float32", torch.device("cpu"))
    assert max(sizes) <= max(2000 * 24, len(expected["lm_head.bias"]))
    assert torch.equal(weights.unembedding.weight, expected["lm_head.weight"])
