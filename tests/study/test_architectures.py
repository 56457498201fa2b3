"""Studies of mixtures and hybrids, and of models that are spread, adapted, quantised or multimodal."""

import json
import subprocess
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.tiny_models import tiny_model
from circuitkit import Graph, InputError, Report
from circuitkit.backends.general.network import Bridged
from circuitkit.backends.general.offload import Offload
from circuitkit.bundles.model_folder import write_model
from circuitkit.circuits.catalog import Catalog
from circuitkit.engine.session import Session
from circuitkit.flows.cluster import _gpus
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.functions import logit_diff
from circuitkit.models import placement
from circuitkit.models.architecture import wrapped
from circuitkit.models.bridging import load_bridged
from circuitkit.models.card import describe
from circuitkit.models.locate import locate
from circuitkit.models.pretrained import _resting
from tests.support.everything import everything
from tests.support.models import VOCAB, random_examples, small_tokenizer
from tests.support.pretend_gpu import CPU, GPU, CheckDevices, pretend_gpu

MIXED = {"nodes": ["a0.h1", "a2.h0", "a2.h3@end", "m1.e2", "m1.e4@end", "m1.shared", "m3"]}


def save(folder, model):
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return model


def saved(lab, kind, name="model", **changes):
    return save(lab.folder / name, tiny_model(kind, len(small_tokenizer()), **changes))


def own_logit_diffs(lab, model):
    examples = lab.plan().settings[0].examples
    logits = [model(torch.tensor([x.clean])).logits[0, -1].detach() for x in examples]
    return [float(x[e.correct[0]] - x[e.incorrect[0]]) for x, e in zip(logits, examples, strict=True)]


def test_experts_and_state_space_heads_go_through_every_analysis(lab, monkeypatch):
    monkeypatch.setattr("circuitkit.training.constants.STEPS", 2)
    saved(lab, "nemotron_h")
    lab.write("mixed.json", MIXED)
    lab.write(
        "edges.json", {"edges": ["input->a0.h1", "a0.h1->a2.h0", "a2.h0->logits", "a0.h1->m1", "m1->logits"]}
    )
    keys = {"model": "model", "circuits": ["mixed.json", "edges.json"], "degenerate_below": 0}
    lab.run(**keys, interventions=list(INTERVENTIONS), mean={"path": "prompts.csv"}, n_examples=4)
    assert {row["status"] for row in lab.sql("FROM scores")} <= {"ok", "inverted", "noisy"}

    analyses = {"controls": {"random": 3}, "knockouts": True, "additions": True, "attention": True}
    maps = {
        "maps": ["heads", "mlps", "experts", "stream"],
        "paths": ["a0.h2", "m3"],
        "audit": ["necessity", "minimality"],
    }
    lab.run(**keys, **analyses, **maps, interventions="patching")
    assert {"m1.e2", "m1.shared", "a0.h1"} <= {
        row["node"] for row in lab.sql("FROM knockouts WHERE circuit = 'mixed'")
    }
    cells = {row["node"] for row in lab.sql("FROM maps WHERE map = 'experts'")}
    assert cells == {"m1.shared", *(f"m1.e{n}" for n in range(6))}
    assert {row["node"] for row in lab.sql("FROM attention")} == {"a2.h0", "a2.h3"}
    edges = {row["edge"] for row in lab.sql("FROM edges WHERE circuit = 'mixed'")}
    assert {"input->a0.h1", "a0.h1->a2.h0<k>"} <= edges
    assert "input->a0.h1<q>" not in edges
    assert lab.sql("SELECT sum(share) AS k FROM routing")[0]["k"] == pytest.approx(2)
    assert [row["circuit"] for row in lab.sql("FROM rerouting")] == ["mixed", "edges"]
    text = repr(report := Report(lab.store))
    assert all(
        words in text for words in ("3 experts", "has no attention pattern", "routed experts", "rerouted")
    )
    assert "Each expert at end" in report._repr_html_()
    for name in ("mixed", "edges"):
        assert lab.cli("export", name, "--store", "results", "--out", f"out/{name}.json").status == 0
    assert lab.run(**keys | {"circuits": "out"}, interventions="patching") == (0, 2)


def test_every_method_finds_experts_and_keeps_the_dense_layers(lab):
    saved(lab, "deepseek_v3")
    methods = [{"discover": "exact"}, {"discover": "eap-ig"}, {"discover": "mask", "steps": 3}]
    circuits = [method | {"level": "expert", "nodes": 4} for method in methods]
    lab.run(
        model="model", circuits=[*circuits, {"discover": "eap-ig", "edges": 20}], interventions="patching"
    )
    for row in lab.sql("FROM circuits WHERE kind = 'nodes'"):
        assert "m0" in row["nodes"]
        assert sum(".e" in name or ".shared" in name for name in row["nodes"]) == 4
    assert not lab.sql("FROM attributions WHERE contains(name, '<')")
    found = lab.cli("discover", "study.yaml", "--level", "expert", "--nodes", 3, "--out", "found.json")
    assert found.status == 0, found.err
    graph = Graph.from_json("found.json")
    assert (len(graph.scores), set(graph.background)) == (21, {"a*", "m0"})
    lab.run(model="model", circuits={"path": "found.json", "nodes": 5}, interventions="patching")
    for entry, message in (
        ({"discover": "relp", "edges": 5}, "rules only for"),
        ("bad.json", "experts of `m1` are 0-5 and `shared`"),
    ):
        lab.write("bad.json", {"nodes": ["m1.n3"]})
        with pytest.raises(InputError, match=message):
            lab.plan(model="model", circuits=[entry])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("qwen3_next", "float32"), ("gpt2", "float32"), ("mixtral", "bfloat16")]
)
def test_an_offloaded_model_gives_the_same_values(lab, kind, dtype):
    n_bytes = saved(lab, kind).num_parameters() * getattr(torch, dtype).itemsize
    keys = {
        "circuits": ["circuits/heads.json", {"discover": "eap-ig", "edges": 20, "steps": 2}],
        "interventions": ["patching", "mean"],
    }
    model = {"name": "model", "dtype": dtype, "backend": "general"}
    lab.run(model=model, **keys)
    expected = lab.values()
    lab.run(
        model=model | {"device_map": "auto", "max_memory": {"cpu": n_bytes * 9 // 10}}, fresh=True, **keys
    )
    assert lab.values() == pytest.approx(expected, abs=1e-5)
    assert "3 on disk" in lab.cli("check", "study.yaml").out


def test_a_layer_is_fetched_once_for_many_circuits_and_is_not_kept_for_gradients(lab):
    saved(lab, "mixtral")
    resting = placement.Placement("cpu", ["cpu", "disk", "disk", "disk"], {})
    network = load_bridged(locate("model", None, lab.folder), "float32", CPU, resting)
    session, shape, examples = Session(network, logit_diff), network.shape, random_examples()

    def fetches(circuits):
        before = network.offload.n_fetches
        session.score(examples, [graph.fit(shape, 32) for graph in circuits])
        return network.offload.n_fetches - before

    nodes = [Graph([f"a{n % 4}.h{n // 4}"], background=["m*"]) for n in range(16)]
    edges = [Graph(edges=graph.fit(shape, 32).edge_names()) for graph in nodes]
    assert fetches([*nodes, *edges]) <= 3 * 3  # for the corrupt run, the clean run, and all 32 circuits

    stream = torch.randn(5, 32, requires_grad=True)
    out = network.layers[1].mlp.output(stream)
    weights = weakref.ref(network.modules.layers[1].modules.experts.down_proj.untyped_storage())
    network.offload.fetch(2)
    assert weights() is None
    assert torch.autograd.grad(out.sum(), stream)[0].any()


def test_layers_rest_on_two_devices_and_run_on_one(monkeypatch):
    """The pretend GPU computes. Two layers rest there, and two in main memory."""
    monkeypatch.setattr("circuitkit.engine.batches.default_budget", lambda model: 10**8)
    monkeypatch.setattr("circuitkit.training.constants.STEPS", 2)
    examples, settings = random_examples(3), {"hidden_size": 24, "head_dim": 6}
    expected = everything(
        Bridged(wrapped(tiny_model("llama", VOCAB, **settings)), Offload({}, CPU)), examples
    )
    model = tiny_model("llama", VOCAB, **settings)
    with pretend_gpu():
        for name, part in model.named_modules():
            place = CPU if name.startswith(("model.layers.2", "model.layers.3")) else GPU
            for tensors in (part._parameters, part._buffers):
                tensors |= {key: x.detach().to(place) for key, x in tensors.items() if x is not None}
        spread = placement.Placement("cuda:0", ["cuda:0", "cuda:0", "cpu", "cpu"], {})
        offload = Offload(_resting(model, spread, None), GPU)
        fetch = offload.fetch

        def fetch_on_the_way_back_too(layer):
            with CheckDevices(has_float64=True):
                fetch(layer)

        offload.fetch = fetch_on_the_way_back_too
        network = Bridged(wrapped(model), offload)
        found = everything(network, examples)
    assert network.offload.n_fetches
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_real_gpus_give_the_cpus_values(lab):
    saved(lab, "qwen3_next")
    located, found = locate("model", None, lab.folder), []
    for device, spread in (
        (CPU, None),
        (GPU, placement.Placement("cuda:0", ["cuda:0", "cuda:1", "cpu", "disk"], {})),
    ):
        network = load_bridged(located, "float32", device, spread)
        found.append(
            Session(network, logit_diff).attributions(
                random_examples(), [1.0], Catalog(network.shape, "edge")
            )
        )
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_layers_fill_two_pretend_gpus_then_main_memory_then_the_disk(lab, monkeypatch):
    saved(lab, "mixtral", num_hidden_layers=8)
    card = describe(locate("model", None, lab.folder))
    layer, fixed = 4 * card.layer_parameters[0], 4 * card.sizes["outside_layers"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(placement, "gpu_memories", lambda: {"cuda:0": 10**9, "cuda:1": 10**9})

    def layers(max_memory):
        return (
            lab.plan(model={"name": "model", "max_memory": max_memory}, circuits=[])
            .models[0]
            .loading.placement(None)
            .layers
        )

    limits = {0: fixed + 3 * layer, "cuda:1": 3 * layer, "cpu": 2 * layer}
    assert layers(limits) == ["cuda:0"] * 2 + ["cuda:1"] * 3 + ["cpu"] * 2 + ["disk"]
    assert layers("1GB") == ["cuda:0"] * 8
    for wrong, message in (
        ({0: fixed}, "embeddings and one layer"),
        (limits | {"disk": 1}, "do not fit"),
        ({0: "1GB", 2: "1GB"}, "only cuda:0, cuda:1"),
        ({0: "2GB"}, "Lower it"),
        ({"cpu": "1GB"}, "gives it no weights"),
        ({"gpu": "1GB"}, "no place"),
        ("much", "not a size"),
    ):
        with pytest.raises(InputError, match=message):
            layers(wrong)
    assert (_gpus(2, None, is_spread=True), _gpus(2, None, is_spread=False)) == (["0,1", "2,3"], ["0", "1"])


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gemma4", "qwen3_vl", "llava"])
def test_a_multimodal_checkpoint_gives_its_text_model(lab, kind):
    model = saved(lab, kind)
    lab.write("full.json", {"removed": []})
    write_model(locate("model", None, lab.folder), lab.folder / "packed", chat=False)
    lab.run(model=["model", "packed"], circuits="full.json", interventions="patching")
    assert lab.values() == pytest.approx(own_logit_diffs(lab, model) * 2, abs=1e-4)


def test_an_adapter_loads_onto_its_base_and_both_are_in_the_key(lab):
    from peft import LoraConfig, get_peft_model

    def adapt(seed):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(lab.folder / "model"), config)
        adapted.save_pretrained(lab.folder / "adapter")
        save(lab.folder / "merged", adapted.merge_and_unload())

    saved(lab, "llama")
    adapt(0)
    lab.write("circuits/neurons.json", {"nodes": ["m1.n3", "m2.n5"], "background": ["a*"]})
    lab.run(model=["adapter", "merged", "model"], interventions=["patching", "zero"])
    ours, merged, base = (lab.values(f"model = '{name}'") for name in ("adapter", "merged", "model"))
    assert ours == pytest.approx(merged, abs=1e-4)
    assert ours != pytest.approx(base, abs=0.1)
    assert lab.run(model="adapter", interventions="patching") == (0, 3)
    adapt(1)
    assert lab.run() == (3, 0)
    saved(lab, "llama", seed=5)
    assert lab.run() == (3, 0)
    assert "cannot hold a PEFT adapter" in lab.cli("bundle", "study.yaml", "--out", "b.zip").err


def test_a_quantised_model_gives_its_own_values(lab):
    from transformers import BitsAndBytesConfig

    saved(lab, "llama", "plain", hidden_size=64, head_dim=16, intermediate_size=128)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = save(
        lab.folder / "model",
        AutoModelForCausalLM.from_pretrained(lab.folder / "plain", quantization_config=config),
    )
    names = describe(locate("model", None, lab.folder)).shape.names(nodes=False)
    lab.write("full.json", {"edges": names})
    lab.run(model=["model", "plain"], circuits="full.json", interventions="zero")
    model.train()  # which spares it bitsandbytes' kernel for bfloat16
    assert lab.values("model = 'model'") == pytest.approx(own_logit_diffs(lab, model), abs=1e-3)
    assert lab.values("model = 'model'") != pytest.approx(lab.values("model = 'plain'"), abs=0.02)
    lab.run(model=["model", "plain"], circuits={"discover": "eap", "nodes": 3}, interventions="zero")
    ours, plain = (
        [x["score"] for x in lab.sql("FROM attributions WHERE model = $1 ORDER BY name", name)]
        for name in ("model", "plain")
    )
    assert torch.corrcoef(torch.tensor([ours, plain]))[0, 1] > 0.5


def test_a_models_own_code_runs_only_if_the_study_asks(lab, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(lab.folder / "modules"))
    model, marker = saved(lab, "llama"), lab.folder / "ran"
    lab.write(
        "model/own.py",
        f"import pathlib\nimport transformers\npathlib.Path({str(marker)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class LlamaForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n",
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.LlamaForCausalLM"},
    }
    lab.write("model/config.json", json.loads((lab.folder / "model/config.json").read_text()) | own)
    lab.write("full.json", {"removed": []})
    with pytest.raises(InputError, match="trust_remote_code: true"):
        lab.plan(model="model", circuits="full.json")
    assert not marker.exists()
    lab.run(
        model={"name": "model", "trust_remote_code": True}, circuits="full.json", interventions="patching"
    )
    assert marker.exists()
    assert lab.values() == pytest.approx(own_logit_diffs(lab, model), abs=1e-4)


def test_loading_a_multimodal_checkpoint_installs_nothing(lab, monkeypatch):
    saved(lab, "mistral3")
    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda self, command, *_, **__: started.append(command))
    lab.run(model={"name": "model", "backend": "general"}, interventions="patching")
    assert (started, len(lab.values())) == ([], 16)
