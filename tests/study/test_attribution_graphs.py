"""Attribution graphs and circuit-tracer's transcoders, against plain hooks that follow the contract."""

import json
import random
import zipfile
from urllib.parse import urlencode

import numpy
import pytest
import torch
from safetensors.torch import save_file
from scipy.stats import spearmanr

from circuitkit import Graph, InputError, Pipeline, Report
from circuitkit.models import transcoder_files, transcoders
from tests.support.lab import read_csv
from tests.support.transcoders import WIDTH, Transcoders, node_of

PEOPLE = [("Tom", "Amy"), ("Ben", "Eve"), ("Amy", "Sam"), ("Eve", "Tom"), ("Sam", "Ben")]
ROWS = [
    {"clean": f"When {a} met {b}, it was {a}", "corrupt": f"When {b} met {a}, it was {b}"}
    | {"correct": f" {a}", "incorrect": f" {b}"}
    for a, b in PEOPLE
]
NODES = [
    "m0.f3@7",
    "m1.f2@7",
    "m0.f4@1",
    "m2.error@7",
    "m0.f5@7",
    "m2.f1@7",
    "m1.f0@3",
    "m1.error@1",
    "m0.f3@1",
]
SUPERNODES = {"early": ["m0.f3@7", "m0.f4@1"], "<b>late</b>": ["m1.f2@7", "m2.error@7"]}
KEPT = ["patching", "zero", "mean", "mean-positional"]
CHANGED = ["noising", "knockout-zero", "knockout-mean", "steer 1.5"]
QUICK = {"interventions": ["patching"], "controls": {"random": 0}}


def close(values):
    return pytest.approx(values, abs=3e-4)


def set_up(lab, crosses=True, **keys):
    twin = Transcoders(lab.model, crosses, **keys).save(lab.folder / "set")
    lab.write("prompts.csv", ROWS)
    lab.write("graph.json", twin.graph(ROWS[1]["clean"], NODES, SUPERNODES, NODES[:2]))
    return twin


@pytest.fixture
def twin(lab):
    return set_up(lab)


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ("fast", {}),
        ("general", {"reads": "ln2.hook_normalized"}),
        ("fast", {"crosses": False, "reads": "mlp.hook_in"}),
        ("fast", {"crosses": False, "k": 4}),
    ],
)
def test_every_intervention_gives_what_plain_hooks_do(lab, backend, keys, monkeypatch):
    monkeypatch.setattr("circuitkit.engine.units.coders.DECODER_FLOATS", 200)
    monkeypatch.setattr(transcoders, "ENCODERS_HELD", 2000)
    twin, rng = set_up(lab, **keys), random.Random(0)
    units = [f"m{layer}.{x}" for layer in range(3) for x in ("error", *(f"f{n}" for n in range(WIDTH)))]
    circuits = {f"c{n}": [x + rng.choice(["", "@7", "@3"]) for x in rng.sample(units, 9)] for n in range(2)}
    circuits |= {"first": ["m0.f1", "m0.f2"], "errors": ["m1.error"], "graph": NODES}
    for name in circuits.keys() - {"graph"}:
        lab.write(f"own/{name}.json", {"nodes": circuits[name], "transcoders": "../set", "background": ["*"]})
    model = {"name": str(lab.model), "backend": backend}
    lab.run(model=model, circuits=["own", "graph.json"], **QUICK | {"interventions": KEPT + CHANGED})
    rows = lab.sql(
        "SELECT circuit, intervention, list(y_circuit ORDER BY example) AS y FROM examples GROUP BY ALL"
    )
    assert len(rows) == len(circuits) * len(KEPT + CHANGED)
    for row in rows:
        assert row["y"] == close(twin.values(ROWS, circuits[row["circuit"]], row["intervention"])), row
    assert len({round(row["y"][0], 3) for row in rows}) > 25


def test_what_a_study_with_no_options_answers(lab, twin):
    lab.run(circuits=["graph.json"])
    assert [name for _, name in lab.scores()] == [*KEPT, "steer -2", "steer 2"]
    clean, corrupt = (
        numpy.array([float(twin.metric(twin.run(x[side])[0], x)) for x in ROWS])
        for side in ("clean", "corrupt")
    )

    def faithfulness(nodes, rows=slice(None)):
        return (twin.values(ROWS, nodes, "patching") - corrupt)[rows].sum() / (clean - corrupt)[rows].sum()

    features, patching = [x for x in NODES if "error" not in x], "WHERE intervention = 'patching'"
    [errors] = lab.sql(f"FROM error_nodes {patching}")
    every = [*features, "m0.error", "m1.error", "m2.error"]
    assert [errors["with_errors"], errors["without_errors"]] == pytest.approx(
        [*map(faithfulness, (every, features))], rel=1e-2
    )
    beyond = [row["faithfulness"] for row in lab.sql(f"FROM beyond_prompt {patching}")]
    assert beyond == pytest.approx([faithfulness(NODES, [1]), faithfulness(NODES, [0, 2, 3, 4])], rel=1e-2)
    assert lab.sql(f"FROM controls {patching}")[0]["n_random"] == 10

    as_changed = {
        "patching": "noising",
        "zero": "knockout-zero",
        "mean": "knockout-mean",
        "steer 2": "steer 2",
    }
    supernodes = [row for row in lab.sql("FROM supernodes") if row["intervention"] in as_changed]
    assert len(supernodes) == 8
    for row in supernodes:
        values = twin.values(ROWS, SUPERNODES[row["supernode"]], as_changed[row["intervention"]])
        assert row["change"] == close((values - clean).mean())

    changes = numpy.array([twin.values(ROWS, [node], "knockout-zero") - clean for node in NODES])
    influences = lab.sql("FROM influences")
    assert [row["node"] for row in influences] == NODES
    assert [row["own_change"] for row in influences] == close(changes[:, 1].tolist())
    assert [row["change"] for row in influences] == close(changes.mean(1).tolist())
    scores = [row["score"] for row in influences]
    wanted = [spearmanr(scores, [abs(row[key]) for row in influences])[0] for key in ("own_change", "change")]
    assert [row["correlation"] for row in lab.sql("FROM influence_correlations")] == close(wanted)

    out = " ".join(lab.cli("report", "--html", "page.html").out.split())
    for words in (
        "7 features, 2 errors, 9 embeddings and 2 logits",
        "on 4 other prompts",
        "rank correlation",
    ):
        assert words in out
    page = (lab.folder / "page.html").read_text()
    assert "&lt;b&gt;late" in page
    assert "<b>late" not in page
    assert lab.run(circuits=["graph.json"]) == (0, 6)


def test_random_features_fire_where_they_are_kept(lab, twin):
    from circuitkit.steps.missing import RequestedResults
    from circuitkit.steps.run import new_run

    lab.write(
        "own.json", {"nodes": ["m0.f1@3", "m1.f11", "m1.f2"], "transcoders": "set", "background": ["*"]}
    )
    lab.run(circuits=["own.json"], interventions=["patching"], controls={"random": 30})
    run = new_run(lab.plan())
    rivals = [
        x.circuit for x in RequestedResults(run, run.plan.models[0]).wanted if "random" in str(x.variant.name)
    ]
    fired = torch.stack([torch.stack(twin.run(row["clean"])[1]["features"]) for row in ROWS]).any(0)
    drawn = {(unit.site.layer, unit.number) for circuit in rivals for unit, _ in circuit.units}
    assert {circuit.units.count for circuit in rivals} == {3}
    assert all(fired[0, 4, n] if layer == 0 else fired[1, 1:, n].any() for layer, n in drawn)
    assert len(drawn) > 8


@pytest.mark.parametrize("crosses", [True, False])
def test_discovery_scores_by_the_gradient_through_every_layer(lab, crosses):
    twin = set_up(lab, crosses)
    entry = {"discover": "eap", "transcoders": "set", "nodes": 5, "held_out": False}
    lab.run(circuits=[entry, entry | {"discover": "mask", "steps": 4}], **QUICK)
    found = {row["name"]: row["score"] for row in lab.sql("FROM attributions WHERE circuit LIKE 'eap%'")}
    wanted = dict.fromkeys(found, 0.0)
    for row in ROWS:
        nudges = {}

        def nudged(name, layer, live, nudges=nudges):
            return live + nudges.setdefault((name, layer), torch.zeros_like(live, requires_grad=True))

        logits, clean = twin.run(row["clean"], nudged)
        twin.metric(logits, row).backward()
        corrupt = twin.run(row["corrupt"])[1]
        for (name, layer), nudge in nudges.items():
            effects = ((clean[name][layer].detach() - corrupt[name][layer]) * nudge.grad).sum(0) / len(ROWS)
            named = (
                {"error": effects.sum()} if name == "error" else {f"f{n}": x for n, x in enumerate(effects)}
            )
            for unit, effect in named.items():
                wanted[f"m{layer}.{unit}"] += float(effect)
    assert found == close(wanted)
    assert len(lab.scores()) == 2


def test_constants_are_trained_across_layers(lab, twin, monkeypatch):
    every = [f"m{layer}.{x}" for layer in range(3) for x in ("error", *(f"f{n}" for n in range(WIDTH)))]
    lab.write("all.json", {"nodes": every, "transcoders": "set", "background": ["*"]})
    lab.run(circuits=["all.json"], interventions=["optimal", "resample"], n_examples=3)
    assert list(lab.scores().values()) == pytest.approx([1, 1], abs=1e-2)


def test_sizes_pins_positions_and_labels(lab, twin):
    ids = [node_of(name)["node_id"] for name in NODES]
    marks = {
        "pinnedIds": ",".join([*ids[4:6], "4_Tom"]),
        "supernodes": json.dumps([["x", ids[4]], ["x", ids[5]]]),
    }
    url = "https://example.org/graph?" + urlencode(marks | {"clerps": json.dumps([["0_20_8", "names"]])})
    entries = {
        "top": {"nodes": [3]},
        "file": {"pinned": True},
        "url": {"pins": url},
        "wide": {"positions": False},
    }
    lab.run(
        circuits=[{"path": "graph.json", "name": name} | keys for name, keys in entries.items()],
        curves=True,
        **QUICK,
    )
    read = {name: Graph.from_store(lab.store, name) for name in ("top-3", "file", "url", "wide")}
    assert [set(graph.nodes) for graph in read.values()] == [
        set(NODES[:3]),
        set(NODES[:2]),
        set(NODES[4:6]),
        {name.partition("@")[0] for name in NODES},
    ]
    assert read["url"].groups == {"x": {"m0.f5"}, "x (2)": {"m2.f1"}}
    assert lab.sql("SELECT circuit, unit, label FROM units WHERE label NOT NULL") == [
        {"circuit": "url", "unit": "m0.f5", "label": "names"}
    ]
    assert 'm0.f5 is "names"' in lab.cli("report").out
    assert len(lab.sql("FROM areas")) == 4
    graph = Graph.from_file("graph.json", pins=url, pinned=False)
    graph.to_json("copy.json")
    copy = Graph.from_file("copy.json")
    assert (copy, copy.traced, copy.labels, len(copy.nodes)) == (
        graph,
        graph.traced,
        graph.labels,
        len(NODES),
    )


def test_an_id_that_an_error_shares_with_a_feature(lab, twin):
    lab.write(
        "graph.json", twin.graph(ROWS[0]["clean"], ["m0.f2@3", "m2.error@3", "m1.f1@3"], pinned=["m0.f2@3"])
    )
    assert Graph.from_file("graph.json").nodes == {"m0.f2@3", "m2.error@3", "m1.f1@3"}
    plan = lab.plan(circuits=[{"path": "graph.json", "pinned": True}])
    assert any("stands for m0.f2@3 and m2.error@3" in warning for warning in plan.warnings)


def test_positions_on_prompts_of_another_length_or_with_no_bos(lab, twin):
    lab.write("longer.csv", [*ROWS, ROWS[0] | {"clean": "When Tom met Amy, it was it was Tom"}])
    with pytest.raises(InputError, match=r"example 5.*11 tokens and the graph's has 9.*`positions: false`"):
        lab.plan(circuits=["graph.json"], task="longer.csv")
    assert lab.plan(circuits=[{"path": "graph.json", "positions": False}], task="longer.csv").candidates
    lab.write(
        "same.csv",
        [
            row
            | {side: f"When {row[side]}".replace("When When", "When Tom") for side in ("clean", "corrupt")}
            for row in ROWS
        ],
    )
    plan = lab.plan(
        model={"name": str(lab.model), "prepend_bos": False}, circuits=["graph.json"], task="same.csv"
    )
    assert {"m0.f3@8", "m0.f3@2"} <= plan.candidates[0].graph.nodes


def edited(data, node=None, **metadata):
    data["nodes"][0] |= node or {}
    data["metadata"] |= metadata
    return data


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"scan": "gemma-2-2b"}, {"transcoders": "set"}, "for another model, 'gemma-2-2b'"),
        ({"scan": "theirs", "info": {"transcoder_set": "set"}}, {}, "for another model, 'theirs'"),
        ({"prompt_tokens": ["x"] * 20}, {}, "for another model: its prompt has 20 tokens"),
        ({"scan": "mine"}, {}, "does not name its transcoders"),
        ({"node": {"node_id": "0_12_8"}}, {}, "there is no `m0.f12`"),
        ({"node": {"node_id": "0_12_8", "influence": 1}}, {"nodes": 2}, "there is no `m0.f12`"),
        ({"node": {"node_id": "x", "feature": 7}}, {}, "does not say which feature"),
        ({"node": {"feature_type": "lorsa"}}, {}, "node 1: it is of the type 'lorsa'"),
        ({"node": {"ctx_idx": 9}}, {}, "the prompt has 9 tokens"),
        ({"node": {"influence": "nan"}}, {}, "must be a number"),
        ({}, {"pins": "https://example.org/?pinnedIds=9_9_9"}, "'9_9_9' is not in this graph"),
        ({}, {"pins": "https://example.org/graph"}, "Paste the whole URL"),
        ({}, {"transcoders": "./absent"}, "no cfg.json or config.yaml"),
        ({}, {"path": "circuits/heads.json", "pinned": True}, "is for the JSON of an attribution graph"),
        ({}, {"path": "graph.pt"}, "pickled attribution graph"),
        ({}, {"path": "one.json"}, "Give it as `transcoders`"),
    ],
)
def test_what_is_refused(lab, twin, changes, keys, message):
    lab.write("graph.json", edited(twin.graph(ROWS[0]["clean"], NODES), **changes))
    lab.write("one.json", {"nodes": ["m1.f1"], "dictionaries": {"m1": "set"}})
    torch.save(
        {"adjacency_matrix": torch.eye(2), "active_features": torch.eye(2), "cfg": range(2)}, "graph.pt"
    )
    with pytest.raises(InputError, match=message):
        lab.plan(circuits=[{"path": "graph.json"} | keys])


def test_transcoders_of_another_model_or_shape(lab, twin):
    twin.save(lab.folder / "set", model_name="google/gemma-2-2b")
    with pytest.raises(InputError, match="trained on another model"):
        lab.plan(circuits=["graph.json"])
    assert lab.plan(circuits=[{"path": "graph.json", "transcoders": {"path": "set", "other_model": True}}])
    twin.layers[1]["W_dec"] = twin.layers[0]["W_dec"].clone()
    twin.save(lab.folder / "set")
    with pytest.raises(InputError, match="for a model of 4 layers"):
        lab.plan(circuits=["graph.json"])


@pytest.mark.parametrize("form", ["npz", "scope 2", "scope 2 across layers"])
def test_gemma_scopes_files_by_their_hub_names(lab, form, monkeypatch):
    twin = set_up(lab, crosses="across" in form)
    (lab.folder / "hub/org/weights").mkdir(parents=True)
    (lab.folder / "hub/org/sets").mkdir()
    names = [f"{n}.npz" if form == "npz" else f"{n}.safetensors" for n in range(3)]
    for n, arrays in enumerate(twin.layers):
        decoder = (
            torch.nn.functional.pad(arrays["W_dec"], (0, 0, n, 0)) if twin.crosses else arrays["W_dec"][:, 0]
        )
        saved = arrays | {"W_enc": arrays["W_enc"].T.contiguous(), "W_dec": decoder}
        if form == "npz":
            numpy.savez(f"hub/org/weights/{names[n]}", **saved)
        else:
            saved |= {"affine_skip_connection": torch.eye(decoder.shape[-1])}
            save_file({key.lower(): x for key, x in saved.items()}, f"hub/org/weights/{names[n]}")
    twin.save(lab.folder / "hub/org/sets/small", transcoders=[f"hf://org/weights/{name}" for name in names])
    monkeypatch.setattr(
        transcoder_files, "fetched", lambda repository, path, _: lab.folder / "hub" / repository / path
    )
    transcoder_files._on_hub.cache_clear()
    lab.write("graph.json", twin.graph(ROWS[0]["clean"], NODES, scan="org/sets//small@main"))
    lab.run(circuits=["graph.json"], **QUICK)
    assert lab.values() == close(twin.values(ROWS, NODES, "patching"))
    assert ("skip connections" in str(lab.record["warnings"])) == (form != "npz")


def test_an_edit_to_one_decoder_is_computed_again(lab, twin):
    lab.run(circuits=["graph.json"], **QUICK)
    twin.layers[0]["W_dec"][3, 2] += 1
    twin.save(lab.folder / "set")
    assert lab.run(circuits=["graph.json"], **QUICK) == (1, 0)
    assert lab.values() == close(twin.values(ROWS, NODES, "patching"))


def test_init_writes_a_study_that_runs(lab, twin):
    assert "Give it with `--model`" in lab.cli("init", "new", "--from", "graph.json").err
    assert lab.cli("init", "new", "--from", "graph.json", "--model", lab.model).status == 0
    [row] = read_csv("new/prompts.csv")
    assert row == {"clean": f"<|endoftext|>{ROWS[1]['clean']}", "correct": " Tom"}
    outcome = lab.cli("run", "new/study.yaml")
    assert outcome.status == 0, outcome.err
    assert "Add prompts to see whether it holds" in " ".join(outcome.out.split())
    assert Report("new/results").markdown()


def test_a_bundle_has_the_graph_as_it_was_read(lab, twin):
    url = (
        f"https://example.org/an-authors-graph?pinnedIds={','.join(node_of(x)['node_id'] for x in NODES[:4])}"
    )
    circuits = [{"path": "graph.json", "pins": url, "transcoders": "set", "name": "pinned"}, "graph.json"]
    lab.run(circuits=circuits, interventions=["patching"], controls={"random": 2})
    outcome = lab.cli("bundle", "study.yaml", "--out", "b.zip")
    assert outcome.status == 0, outcome.err
    with zipfile.ZipFile("b.zip") as bundle:
        assert not any(b"an-authors-graph" in bundle.read(name) for name in bundle.namelist())
    outcome = lab.cli("verify", "b.zip", "--all")
    assert outcome.status == 0, outcome.err + outcome.out


def test_a_graph_in_a_notebook_an_audit_and_a_drawing(lab, twin):
    graph, pipe = Graph.from_file("graph.json"), Pipeline(lab.model, "prompts.csv", quiet=True)
    for edited_graph in (graph.top_n(3), graph, graph - Graph(nodes=["m0.f3@7"]), graph.top_n(4)):
        pipe.score(edited_graph)  # each starts from the batch of the one before
        assert lab.values() == close(twin.values(ROWS, edited_graph.nodes, "patching"))
    graph.draw("graph.svg")
    assert "f3" in (lab.folder / "graph.svg").read_text()
    keys = {
        "circuits": [{"path": "graph.json", "nodes": 5}],
        "audit": ["baselines", "completeness", "necessity"],
    }
    assert lab.cli("check", lab.study(**keys, **QUICK)).status == 0
    lab.run()
    assert len(lab.sql("FROM audit WHERE detail IS NULL")) == 3
    assert not lab.sql("FROM failures")


def test_cross_layer_features_stay_changed_while_text_is_generated(lab, twin):
    nodes, text = ["m0.f3", "m1.f2", "m0.f5"], ROWS[0]["clean"]
    lab.write("own.json", {"nodes": nodes, "transcoders": "set", "background": ["*"]})
    [ours] = Pipeline(lab.model, quiet=True).generate([text], "own.json", "steer 4", max_new_tokens=3)
    added, tokens = torch.zeros(3, WIDTH), twin.tokens(text)
    added[[0, 1, 0], [3, 2, 5]] = 4
    twin.tokens = lambda _: tokens
    for _ in range(3):
        logits, _ = twin.run(
            "", lambda name, layer, live: live + added[layer] if name == "features" else live
        )
        tokens.append(int(logits.argmax()))
    assert ours == twin.tokenizer.decode(tokens[-3:])
    assert [ours] != Pipeline(lab.model, quiet=True).generate([text], max_new_tokens=3)
