"""A dictionary gets the input that it was trained on, at the tokens that it was trained on, or is refused."""

import gc
import json
import warnings
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from circuitkit import Graph, Pipeline, Report
from circuitkit.errors import InputError
from circuitkit.evaluation.evaluate import evaluate_graph
from circuitkit.models import dictionaries
from tests.support.lab import read_csv
from tests.support.units import described, save_dictionary

OUT = "blocks.1.hook_mlp_out"


def bridge(lab, processed=False):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(str(lab.model), device="cpu")
    if processed:
        model.enable_compatibility_mode(disable_warnings=True)
    return model


def logits_of(model, site, intervention="zero"):
    """With two of the site's features kept, on three prompts."""
    graph = Graph([f"{site}.f2", f"{site}.f5"], background=["*"], dictionaries={site: "sae"})
    texts = [row["clean"] for row in read_csv("prompts.csv")[:3]]
    batches = [([text], [text], None) for text in texts]
    metric = lambda x, *_: x[:, -1, 7] - x[:, -1, 8]  # noqa: E731
    return evaluate_graph(model, graph, batches, metric, intervention, batches, quiet=True), texts


def test_a_model_in_compatibility_mode_gives_the_right_input_or_is_refused(lab):
    plain, processed = bridge(lab), bridge(lab, processed=True)
    centred, folded = (
        {"model_from_pretrained_kwargs": {key: True}} for key in ("center_writing_weights", "fold_ln")
    )
    for site, hook, metadata, is_given in [
        ("m1", "mlp.hook_in", {"hook_name_out": OUT}, False),
        ("m1", "mlp.hook_in", {"hook_name_out": OUT, **folded}, True),
        ("m1", "ln2.hook_normalized", {"hook_name_out": OUT}, True),
        ("r1", "hook_resid_post", {}, False),
        ("r1", "hook_resid_post", centred, True),
        ("a1", "attn.hook_z", {}, False),
    ]:
        kind = "transcoder" if site == "m1" else "standard"
        save_dictionary(lab.folder / "sae", kind, f"blocks.1.{hook}", **metadata)
        if is_given:
            torch.testing.assert_close(
                logits_of(processed, site)[0], logits_of(plain, site)[0], atol=1e-3, rtol=0
            )
        else:
            with pytest.raises(InputError, match="compatibility mode"):
                logits_of(processed, site)
    with pytest.raises(InputError, match="compatibility mode"):
        Pipeline(processed, "prompts.csv").score(Graph(["a1.f2"], dictionaries={"a1": "sae"}), "zero")


def test_fold_ln_gives_what_the_mlp_of_a_folded_model_reads(lab):
    name, folded = "blocks.1.mlp.hook_in", {"fold_ln": True}
    sae = save_dictionary(
        lab.folder / "sae", "transcoder", name, hook_name_out=OUT, model_from_pretrained_kwargs=folded
    ).float()
    (values, texts), model, seen = logits_of(bridge(lab), "m1"), bridge(lab, processed=True), {}
    kept = torch.zeros(20).index_fill(0, torch.tensor([2, 5]), 1)
    hooks = [
        (name, lambda x, hook: seen.update(x=x)),
        (OUT, lambda x, hook: sae.decode(kept * sae.encode(seen["x"]))),
    ]
    logits = model.run_with_hooks(model.to_tokens(texts[0], prepend_bos=True), fwd_hooks=hooks)[0, -1]
    assert float(values[0]) == pytest.approx((logits[7] - logits[8]).item(), abs=1e-3)


@pytest.mark.parametrize("intervention", ["zero", "mean"])
@pytest.mark.parametrize(
    ("site", "hook", "metadata", "covered"),
    [
        ("r1", "blocks.1.hook_resid_post", {"exclude_special_tokens": True}, slice(1, None)),
        ("r1", "blocks.2.hook_resid_pre", {"seqpos_slice": (2, -3, 2), "context_size": 12}, slice(2, 9, 2)),
        ("r1", "model.layers.1", {"seqpos_slice": (3, None), "context_size": 8}, slice(3, None)),
        ("r-1", "blocks.0.hook_resid_pre", {}, slice(None)),
    ],
)
def test_only_the_tokens_that_it_was_trained_on_are_split_or_averaged(
    lab, site, hook, metadata, covered, intervention
):
    sae, model = save_dictionary(lab.folder / "sae", "standard", hook, **metadata).float(), bridge(lab)
    (values, texts), name = logits_of(model, site, intervention), f"blocks.{int(site[1:]) + 1}.hook_resid_pre"
    prompts = [model.to_tokens(text, prepend_bos=True) for text in texts]
    streams = torch.cat([model.run_with_cache(tokens)[1][name][0, covered] for tokens in prompts])
    features = sae.encode(streams)
    mean, error = (x.mean(0) * (intervention == "mean") for x in (features, streams - sae.decode(features)))

    def split(stream, hook):
        stream, kept = stream.clone(), torch.zeros(20).index_fill(0, torch.tensor([2, 5]), 1)
        stream[0, covered] = sae.decode(torch.lerp(mean, sae.encode(stream[0, covered]), kept)) + error
        return stream

    logits = torch.cat([model.run_with_hooks(tokens, fwd_hooks=[(name, split)])[:, -1] for tokens in prompts])
    torch.testing.assert_close(
        values, (logits[:, 7] - logits[:, 8]).detach(), atol=1e-3, rtol=0, check_dtype=False
    )


def test_discovery_and_the_report_leave_those_tokens_out_too(lab, telling):
    sae = save_dictionary(lab.folder / "sae", "topk", "blocks.0.hook_resid_pre", seqpos_slice=(4, None))
    entry = {
        "discover": "eap",
        "dictionaries": {"R-1": "sae"},
        "positions": True,
        "nodes": 4,
        "held_out": False,
    }
    lab.run(circuits=[entry], interventions=["patching", "mean-positional"])
    assert not lab.sql("FROM failures")
    places = {row["name"].partition("@")[2] for row in lab.sql("FROM attributions WHERE score <> 0")}
    assert places and not places & {"0", "1", "2"}
    model = AutoModelForCausalLM.from_pretrained(lab.model).requires_grad_(False)
    prompts = [torch.tensor([example.clean]) for example in lab.plan().settings[0].examples]
    stream = torch.cat(
        [model(x, output_hidden_states=True).hidden_states[0][0, 4:] for x in prompts]
    ).double()
    explained = 1 - (stream - sae(stream)).square().sum() / (stream - stream.mean(0)).square().sum()
    assert lab.sql("FROM dictionaries")[0]["explained"] == pytest.approx(float(explained), rel=1e-3)
    Report(lab.store).save_html("page.html")
    assert "r-1.f" in (lab.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("module", "site"),
    [("h.1", "r1"), ("h.1.mlp", "m1"), ("transformer.h.2.attn", "a2"), ("layers.0.self_attn", "a0")],
)
def test_sparsifys_folders_are_named_after_any_module(lab, module, site):
    from sparsify import SparseCoder, SparseCoderConfig

    SparseCoder(24, SparseCoderConfig(num_latents=30, k=4)).save_to_disk(
        folder := lab.folder / "run" / module
    )
    lab.write("run/config.json", {"model": "gpt2"})
    facts = dictionaries.facts_of(described(folder))
    assert (facts.site, facts.model, facts.is_before_norm) == (site, "gpt2", site != "r1")


def test_another_models_dictionary_is_refused_unless_it_is_meant(lab):
    save_dictionary(lab.folder / "sae", "standard", "blocks.1.hook_resid_post", model_name="gpt2-small")
    lab.write("f.json", {"nodes": ["r1.f0"], "dictionaries": {"r1": "sae"}})
    with pytest.raises(InputError, match=r"another model.*other_model: true"):
        lab.plan(circuits="f.json")
    with pytest.raises(InputError, match="another model"):
        logits_of(bridge(lab), "r1")
    meant = {"r1": {"path": "sae", "other_model": True}}
    lab.write("f.json", {"nodes": ["r1.f0"], "dictionaries": meant})
    found = {"discover": "eap", "dictionaries": meant, "nodes": 2}
    assert lab.run(circuits=["f.json", found], interventions="zero") == (2, 0)
    Graph.from_store(lab.store, "f").to_json("again.json")
    assert json.loads((lab.folder / "again.json").read_text())["dictionaries"] == meant


def released(release, name=None):
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    ids = get_pretrained_saes_directory()[release].saes_map
    return dictionaries.Dictionary(None, release, name or next(iter(ids)))


def test_every_release_of_cross_layer_transcoders_is_refused_before_it_is_fetched(monkeypatch):
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    monkeypatch.setattr("sae_lens.SAE.from_pretrained", lambda *_: pytest.fail("it was fetched"))
    releases = [name for name in get_pretrained_saes_directory() if "clt" in name]
    assert releases
    for release in releases:
        with pytest.raises(InputError, match="cross-layer transcoder"):
            dictionaries.facts_of(released(release))
    with pytest.raises(InputError, match="Set `release` to `gpt2-small-res-jb`"):
        dictionaries.facts_of(dictionaries.Dictionary(None, "jbloom/GPT2-Small-SAEs-Reformatted", "x"))


def test_what_sae_lens_says_or_misreads_of_a_release(lab, monkeypatch, caplog):
    def fetched(release, name):
        if name != "l0r_400m_slimpajama_400m_openr1_math":
            warnings.warn(name, stacklevel=1)
        return save_dictionary(
            lab.folder / "sae", "standard", "blocks.0.hook_resid_post", model_name=base
        ).float()

    monkeypatch.setattr("sae_lens.SAE.from_pretrained", fetched)
    base = "meta-llama/Llama-3.1-8B"
    assert "DeepSeek-R1-Distill" in dictionaries.facts_of(released("llama_scope_r1_distill")).model
    with pytest.raises(InputError, match="cross-layer transcoder"):
        dictionaries.facts_of(dictionaries.Dictionary(None, "lab/saes", "This loads the CLT layer as one"))
    source = {"release": "lab/saes", "id": "Its scale is unknown.", "other_model": True}
    lab.write("f.json", {"nodes": ["r0.f0"], "dictionaries": {"r0": source}})
    lab.run(circuits="f.json", interventions="zero")
    assert "sae-lens warns of the dictionary at `r0`: Its scale is unknown." in lab.record["warnings"]


def test_a_dictionary_leaves_the_device_with_its_user(lab):
    save_dictionary(lab.folder / "sae", "standard", "blocks.1.hook_resid_post")
    loaded = dictionaries.load(described(lab.folder / "sae"), torch.device("cpu"), torch.float64)
    weights = weakref.ref(loaded.directions)
    del loaded
    gc.collect()
    assert weights() is None
