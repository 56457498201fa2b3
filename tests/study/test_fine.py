"""Circuits of positions, neurons and features, as a study asks for them."""

import json
import random
import re
import tracemalloc
import zipfile
from contextlib import nullcontext

import numpy
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError

from circuitkit import Graph, Pipeline, Report
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.export import as_data
from circuitkit.circuits.formats import from_data
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.units import Dictionary, UnitSite
from circuitkit.errors import InputError
from circuitkit.evaluation.evaluate import evaluate_graph
from circuitkit.interventions import INTERVENTIONS
from circuitkit.models import dictionaries
from circuitkit.training import constants
from tests.support.lab import read_csv
from tests.support.units import described, save_dictionary

SHAPE = Shape(3, 4)
FEATURES = {"nodes": ["r1.f0", "r1.f3@0..S1", "r1.f7", "m0.error"], "background": ["*"]}
FEATURES["dictionaries"] = {"r1": "../saes/r1", "M0": "../saes/m0"}


@pytest.fixture
def saes(lab):
    lab.write("fine/features.json", FEATURES)
    return {
        "r1": save_dictionary(lab.folder / "saes/r1", "topk", "blocks.1.hook_resid_post", model_name="tiny"),
        "m0": save_dictionary(lab.folder / "saes/m0", "standard", "blocks.0.hook_mlp_out", model_name="tiny"),
    }


def test_they_are_circuits_like_any_other(lab, telling, saes, monkeypatch):
    monkeypatch.setattr(constants, "STEPS", 2)
    lab.write(
        "fine/neurons.json", {"nodes": ["m0.n5", "M2.N95@end", "m2.n1", "a1.h1"], "background": ["a0.*"]}
    )
    lab.write(
        "fine/placed.txt", "input->m0@0..S1\nm0 -> a1.h1<v> @ S1 .. end\na1.h1->logits@end input->logits"
    )
    edits = [
        {"base": "neurons", "remove": "m0.n5", "add": "m1.n2"},
        {"base": "placed", "remove": "a1.h1->logits@end"},
    ]
    keys = {"circuits": ["fine", *edits], "n_examples": 12}
    assert lab.run(**keys, interventions=list(INTERVENTIONS), knockouts=True, controls={"random": 1}) == (
        50,
        0,
    )
    assert not lab.sql("FROM failures")
    rows = {row["circuit"]: row for row in lab.sql("FROM circuits")}
    sizes = {
        name: (row["level"], row["n_nodes"] - row["n_background"], row["n_tokens"])
        for name, row in rows.items()
    }
    assert (sizes["neurons"][:2], sizes["features"][:2]) == (("neuron", 4), ("feature", 4))
    assert sizes["placed"] == ("edge", 2, 2 + 7 + 1 + 8)
    assert {row["node"] for row in lab.sql("FROM knockouts WHERE circuit = 'features'")} == {
        *(name.partition("@")[0] for name in FEATURES["nodes"]),
        "complement",
    }
    assert lab.sql("SELECT target, position FROM edges WHERE circuit = 'placed' AND source = 'm0'") == [
        {"target": "a1.h1", "position": "s1..end"}
    ]
    assert lab.sql("FROM overlap WHERE circuit_b = 'neurons-edited'")[1]["node_iou"] == pytest.approx(7 / 9)

    for name in ("features", "neurons", "placed"):
        assert lab.cli("export", name, "--store", "results", "--out", f"out/{name}.json").status == 0
    assert json.loads((lab.folder / "out/features.json").read_text())["dictionaries"]["r1"] == "../saes/r1"
    assert lab.run(circuits="out", n_examples=12) == (0, 12)
    assert lab.cli("export", "out/neurons.json", "--format", "eap-ig", "--model", lab.model).status == 2


def test_the_audit_takes_them(lab, telling, saes):
    lab.write("fine/placed.txt", "input->m0@0..S1 m0->a1.h1<v> a1.h1->logits@end")
    lab.write("other.csv", [{key: x for key, x in row.items() if key != "pos_S1"} for row in telling[:8]])
    lab.run(
        circuits="fine",
        interventions="patching",
        audit="all",
        unrelated="other.csv",
        n_examples=6,
        n_greedy_runs=0,
    )
    rows = lab.sql("FROM audit")
    assert not lab.sql("FROM failures")
    parts = {row["detail"] for row in rows if row["test"] == "minimality"}
    assert {"r1.f3", "m0.error", "input->m0"} <= parts
    for test in ("necessity", "baselines", "completeness", "specificity"):
        assert all(
            row["score"] is not None for row in rows if row["test"] == test and row["detail"] is None
        ), test


def test_controls_are_of_the_same_kind_and_size():
    sites = {"r1": Dictionary("x", width=30), "m0": Dictionary("y", width=30)}
    graph = Graph([*FEATURES["nodes"], "m2.n4@end", "a1.h0"], dictionaries=sites, d_mlp=40)
    placed = Graph(edges=["input->m0@s1", "m0->m1@0..s1", "m0->logits", "m1->logits@end"])
    for seed in range(20):
        control = claim_of(graph.fit(SHAPE, 24)).control(random.Random(seed)).placed_names
        kinds = sorted(re.sub(r"(\.[fn]|^a\d\.h)\d+", lambda x: x[1][-1], name) for name in control)
        assert kinds == ["h", "m0.error", "m2n@end", "r1f", "r1f", "r1f@0..s1"]
        edges = claim_of(placed.fit(SHAPE, 24)).control(random.Random(seed)).edge_names()
        assert sorted(name.partition("@")[2] for name in edges) == ["", "0..s1", "end", "s1"]


def test_every_method_finds_them_and_the_page_shows_them(lab, telling, saes):
    sites, few = {"r1": "saes/r1", "m0": "saes/m0"}, {"n_examples": 8, "steps": 3}
    entries = [
        {"discover": "relp", "level": "neuron", "nodes": 30, "n_examples": 8},
        {"discover": "eap-ig", "dictionaries": sites, "nodes": 6, "target": 0.5, **few},
        {"discover": "eap", "positions": True, "edges": 60, "greedy": True, "n_examples": 8},
        {"discover": "mask", "level": "neuron", "positions": True, "nodes": 9, "intervention": "mean", **few},
        {"discover": "mask", "dictionaries": sites, "nodes": 5, "background": ["*", "*.error"], **few},
    ]
    lab.study(circuits=entries, interventions="patching", curves=True, audit="stability", n_stability_runs=2)
    assert lab.cli("check", "study.yaml").status == 0
    lab.run()
    assert not lab.sql("FROM failures")
    rows = {row["circuit"]: row for row in lab.sql("FROM circuits")}
    assert (rows["relp-neurons-30"]["background"], rows["relp-neurons-30"]["n_background"]) == (["a*"], 12)
    assert rows["mask-features-5"]["n_background"] == 15 + 2
    assert all(
        row["faithfulness"] == pytest.approx(1, abs=1e-4) for row in lab.sql("FROM curves WHERE share = 1")
    )
    counts = lab.sql("SELECT count(*) AS n FROM attributions GROUP BY circuit ORDER BY circuit")
    assert [row["n"] for row in counts] == [42, 42, 262 * 8, 42, 3 * 96 * 8, 3 * 96]
    assert all(
        row["score"] and row["position"] for row in lab.sql("FROM edges WHERE circuit LIKE 'eap-positions%'")
    )
    assert len(lab.sql("FROM audit WHERE test = 'stability' AND detail IS NULL AND score IS NOT NULL")) == 6

    Report(lab.store, circuits=list(rows)).save_html("page.html")
    page, best = (
        (lab.folder / "page.html").read_text(),
        lab.sql("FROM units WHERE circuit = 'relp-neurons-30'")[0],
    )
    assert f"<span>{best['unit']}</span>" in page and "with every error node kept" in page
    assert "30 neurons, with all 12 heads kept" in page
    assert lab.run() == (0, 6)


def test_what_a_feature_does_and_what_its_dictionary_explains(lab, saes):
    from transformers import AutoModelForCausalLM

    lab.run(circuits="fine", interventions="patching", additions=True)
    model, streams, tokens = AutoModelForCausalLM.from_pretrained(lab.model).requires_grad_(False), [], []
    for example in lab.plan().settings[0].examples:
        streams.append(
            model(torch.tensor([example.clean]), output_hidden_states=True).hidden_states[2][0, 1:]
        )
        tokens += example.clean[1:]
    stream, sae, text = torch.cat(streams).double(), saes["r1"], lab.plan().models[0].card.tokens.text
    features = sae.encode(stream)
    [fit], [unit] = lab.sql("FROM dictionaries WHERE site = 'r1'"), lab.sql("FROM units WHERE unit = 'r1.f7'")
    explained = 1 - (stream - sae.decode(features)).square().sum() / (stream - stream.mean(0)).square().sum()
    assert (fit["explained"], fit["n_active"]) == pytest.approx((float(explained), 5), rel=1e-3)
    assert unit["activations"][0] == pytest.approx(float(features[:, 7].max()), rel=1e-4)
    assert unit["tokens"][0] == text(tokens[features[:, 7].argmax()])
    direction = (sae.W_dec[7] - sae.W_dec[7].mean()).float() * model.transformer.ln_f.weight
    assert unit["promotes"] == [
        text(token) for token in (model.lm_head.weight @ direction).topk(8).indices.tolist()
    ]

    [errors], features = lab.sql("FROM error_nodes"), FEATURES["nodes"][:3]
    for name, nodes in {"with": [*features, "m0.error", "r1.error"], "without": features}.items():
        lab.write("fine/features.json", FEATURES | {"nodes": nodes})
        assert lab.run(circuits="fine", interventions="patching") == (0, 1)
        assert errors[f"{name}_errors"] == lab.scores()["features", "patching"]


def test_a_test_takes_the_best_scored_units_and_says_so(lab, telling, monkeypatch, caplog):
    monkeypatch.setattr("circuitkit.circuits.claims.units.MOST_TRIED", 3)
    entry = {"discover": "eap", "level": "neuron", "nodes": 10}
    lab.run(circuits=[entry], interventions="patching", knockouts=True, additions=True, audit="minimality")
    ranked = [row["name"] for row in lab.sql("FROM attributions ORDER BY rank")]
    assert {row["node"] for row in lab.sql("FROM knockouts")} == {*ranked[:3], "complement"}
    assert {row["node"] for row in lab.sql("FROM additions")} == {*ranked[10:74], "m0", "m1", "m2"}
    assert "takes the 3 best-scored" in caplog.text and "the 64 best-scored units" in caplog.text
    [row] = lab.sql("FROM audit WHERE detail IS NULL")
    assert "Of its 3 best-scored (of 10)" in row["note"] and row["outcome"] != "pass"


def test_the_places_have_each_token_once(lab):
    plan = lab.plan(task="ioi", circuits=[{"discover": "eap", "positions": True, "edges": 5}])
    [found] = plan.discoveries
    assert set(found.catalog.places) == {"IO", "S1", "0..S2-1~IO~S1", "S2", "S2+1..end-1", "end"}
    for example in found.examples:
        tokens = [
            n for where in found.catalog.wheres for place in where.positions for n in example.indices(place)
        ]
        assert sorted(tokens) == list(range(1, len(example.clean)))


def test_a_dictionarys_content_is_in_the_key_and_its_place_is_not(lab, saes):
    assert lab.run(circuits="fine", interventions="patching") == (1, 0)
    (lab.folder / "saes").rename(lab.folder / "moved")
    lab.write("fine/features.json", FEATURES | {"dictionaries": {"r1": "../moved/r1", "m0": "../moved/m0"}})
    assert lab.run() == (0, 1)
    save_dictionary(lab.folder / "moved/r1", "topk", "blocks.1.hook_resid_post", seed=1)
    assert lab.run() == (1, 0)


@pytest.mark.parametrize(
    ("kind", "hook", "keys", "message"),
    [
        ("standard", "blocks.2.hook_resid_post", {}, "trained at `r2`"),
        ("standard", "blocks.1.hook_mlp_out", {}, "trained at `m1`"),
        ("standard", "hook_embed", {}, "which is no site"),
        ("standard", "blocks.1.hook_resid_post", {"d_in": 16}, "has a width of 24"),
        ("standard", "blocks.1.hook_resid_post", {"width": 5}, "no `r1.f7`: the features of `r1` are 0-4"),
        (
            "standard",
            "blocks.1.hook_resid_post",
            {"settings": {"normalize_activations": "layer_norm"}},
            "fixed",
        ),
        ("transcoder", "blocks.1.hook_resid_post", {}, "no `hook_name_out`"),
    ],
)
def test_a_dictionary_that_does_not_fit_is_refused(lab, saes, kind, hook, keys, message):
    save_dictionary(lab.folder / "saes/r1", kind, hook, **keys)
    with pytest.raises(InputError, match=message):
        lab.plan(circuits="fine")


def test_a_dictionary_for_another_model_is_refused(lab):
    lab.write("f.json", {"nodes": ["r1.f0"], "dictionaries": {"r1": "sae"}})
    for name in ("gpt2-small", "pythia-160m"):
        save_dictionary(lab.folder / "sae", "standard", "blocks.1.hook_resid_post", 768, model_name=name)
        with pytest.raises(InputError, match="another model") if "pythia" in name else nullcontext():
            lab.plan(model="gpt2", circuits="f.json")


@pytest.mark.parametrize(
    ("circuit", "message"),
    [
        ({"nodes": ["m0.n96"]}, "neurons of `m0` are 0-95"),
        ({"nodes": ["m3.n0"]}, "no site `m3`"),
        ({"nodes": ["a0.n1"]}, "is not a node"),
        ({"nodes": ["r1.f0"]}, "needs a dictionary at `r1`"),
        ({"nodes": [], "dictionaries": {"r1": "nowhere"}}, "has no cfg.json"),
        ({"nodes": [], "dictionaries": {"r1": {"release": "no-such", "id": "x"}}}, "sae-lens cannot load it"),
        ({"edges": ["m0.n1->logits"]}, "has no edges"),
        ({"edges": ["m0@end->logits"]}, "position comes last"),
        ({"nodes": ["m0@3..1"]}, "runs backwards"),
        ({"nodes": ["m0@end..S1"]}, r"line \d+: the range `end..s1` runs from token"),
        ({"nodes": ["m0@0..end+1"]}, "outside the prompt"),
        ({"removed": ["m0.n1"]}, "takes whole heads and MLPs"),
    ],
)
def test_mistakes(lab, circuit, message):
    with pytest.raises(InputError, match=message):
        lab.plan(circuits=str(lab.write("wrong.json", circuit)))


def test_algebra_is_exact_or_refused():
    first, second = Graph(edges=["m0->m1", "m1->logits@S1"]), Graph(edges=["m0->m1@end", "m1->logits"])
    assert (first & second).edges == {"m0->m1@end", "m1->logits@S1"}
    assert (first - second).edges == {"m0->m1@!end"}
    assert (Graph(["m0.n1", "m0.n2"]) - Graph(["m0.n1"])).nodes == {"m0.n2"}
    with pytest.raises(InputError, match="depends on the prompt"):
        Graph(["m0@0..end"]) - Graph(["m0@S1"])
    with pytest.raises(InputError, match="List neurons in both"):
        Graph(["m0"]) - Graph(["m0.n1"])


def test_a_million_scores_have_no_names():
    sites = tuple(UnitSite(f"r{layer}", 333_333, Dictionary("x", width=333_333)) for layer in range(3))
    array = numpy.random.default_rng(0).normal(size=1_000_002).astype("float32")
    array[333_334], array[5] = 9, -8
    graph = Graph(scores=ScoreTable(Catalog(SHAPE, "feature", sites), array), shape=SHAPE)
    tracemalloc.start()
    text = json.dumps(as_data(graph))
    again = Graph.of(from_data(json.loads(text)))
    assert (again.top_n(2).nodes, again.scores["r0.f4"], again) == ({"r1.error", "r0.f4"}, -8, graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(text) < 6 * len(array) and peak < 50 * len(array)  # a name alone takes 60 bytes


def test_what_sparsify_wrote(lab):
    from sparsify import SparseCoder, SparseCoderConfig

    torch.manual_seed(0)
    coder, folder = SparseCoder(24, SparseCoderConfig(num_latents=30, k=4)), lab.folder / "run/layers.1"
    coder.requires_grad_(False).b_dec.normal_()
    coder.save_to_disk(folder)
    ours, x = dictionaries.load(described(folder), torch.device("cpu"), torch.float32), torch.randn(9, 24)
    values, numbers, _ = coder.encode(x)
    torch.testing.assert_close(ours.encode(x, None), torch.zeros(9, 30).scatter(1, numbers, values))
    torch.testing.assert_close((ours.directions(None), ours.bias), (coder.W_dec.data, coder.b_dec.data))
    circuit = Graph(
        ["r1.error", *(f"r1.f{n}" for n in range(30))], background=["*"], dictionaries={"r1": folder}
    )
    assert Pipeline(lab.model, "prompts.csv").score(circuit, "zero").faithfulness == pytest.approx(
        1, abs=1e-3
    )

    SparseCoder(24, SparseCoderConfig(num_latents=30, k=4, transcode=True)).save_to_disk(f"{folder}.mlp")
    with pytest.raises(InputError, match="Sparsify transcoders is not supported"):
        described(f"{folder}.mlp")


@pytest.mark.parametrize("hook", ["ln2.hook_normalized", "mlp.hook_in", "hook_resid_mid"])
def test_a_transcoder_reads_what_transformer_lens_calls_so(lab, hook):
    from transformer_lens.model_bridge import TransformerBridge

    name, out = f"blocks.1.{hook}", "blocks.1.hook_mlp_out"
    sae = save_dictionary(lab.folder / "sae", "transcoder", name, hook_name_out=out).float()
    model = TransformerBridge.boot_transformers(str(lab.model), device="cpu")
    graph = Graph(["m1.f2", "m1.f5"], background=["*"], dictionaries={"m1": "sae"})
    [text], seen = [row["clean"] for row in read_csv("prompts.csv")[:1]], {}
    kept = torch.zeros(20).index_fill(0, torch.tensor([2, 5]), 1)
    hooks = [
        (name, lambda x, hook: seen.update(x=x)),
        (out, lambda x, hook: sae.decode(kept * sae.encode(seen["x"]))),
    ]
    expected = model.run_with_hooks(model.to_tokens(text, prepend_bos=True), fwd_hooks=hooks)[:, -1, 7]
    values = evaluate_graph(
        model, graph, [([text], [text], None)], lambda x, *_: x[:, -1, 7], "zero", quiet=True
    )
    torch.testing.assert_close(values, expected.detach(), atol=1e-4, rtol=0, check_dtype=False)


def test_a_release_is_loaded_by_sae_lens(lab, saes, monkeypatch):
    def download(repo_id, filename, **_):
        if not (path := lab.folder / repo_id.partition("/")[2] / filename).exists():
            raise EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", download)
    assert lab.run(circuits="fine", interventions="patching") == (1, 0)
    released = {site: {"release": "lab/saes", "id": site} for site in saes}
    lab.write("fine/features.json", FEATURES | {"dictionaries": released})
    assert lab.run() == (0, 1)


def test_a_bundle_has_its_dictionaries_and_reads_no_others(lab, telling, saes):
    entry = {"discover": "eap", "dictionaries": {"r1": "saes/r1"}, "nodes": 3}
    lab.run(circuits=["fine", entry], interventions=["patching", "mean"])
    assert lab.cli("bundle", "study.yaml", "--out", "b.zip").status == 0
    (lab.folder / "saes").rename(lab.folder / "gone")
    assert lab.cli("verify", "b.zip", "--all").status == 0
    with zipfile.ZipFile("b.zip") as good, zipfile.ZipFile("bad.zip", "w") as bad:
        for name in good.namelist():
            content = good.read(name)
            bad.writestr(
                name, content.replace(b"../../dict", b"../../../dict") if "features" in name else content
            )
    outcome = lab.cli("verify", "bad.zip")
    assert outcome.status == 2 and "outside the bundle" in outcome.err


def test_features_are_found_from_the_command_line_and_on_workers(lab, telling, saes):
    lab.study(circuits=[{"path": "out/found.json", "nodes": 4}], interventions="mean")
    flags = "--method", "relp", "--dictionaries", "r1=saes/r1,m0=saes/m0", "--positions", "--n-examples", 8
    assert lab.cli("discover", "study.yaml", *flags, "--out", "out/found.json").status == 0
    lab.run()
    alone = lab.values()
    assert lab.cli("run", "study.yaml", "--fresh", "--workers", 2).status == 0
    assert lab.values() == pytest.approx(alone, abs=1e-4)
