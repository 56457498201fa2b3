"""`discover: mask`, `avoid`, `relp` and the intervention `optimal`, as a study asks for them."""

import math
from itertools import pairwise

import pytest

from benchmarks import planted
from circuitkit import Graph, Pipeline, Report
from circuitkit.circuits.catalog import Catalog
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.errors import InputError
from circuitkit.interventions import INTERVENTIONS
from circuitkit.metrics.functions import logit_diff
from circuitkit.steps import masks
from circuitkit.store import results
from circuitkit.store.folder import Folder
from circuitkit.training import MaskObjective, constants
from circuitkit.training.masks import Mask, new_mask
from tests.support.lab import read_csv

MASK = {"discover": "mask", "steps": 12, "edges": 40, "n_examples": 8}


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(constants, "STEPS", 15)


def ranking(model, intervention, nodes, objective="kl", avoided=(), sizes=()):
    session, examples = Session(model.weights, logit_diff), planted.prompts("main", 64, 0)
    names = session.model.shape.names(nodes)
    aim = MaskObjective(
        Catalog(session.model.shape, "node" if nodes else "edge"),
        objective,
        60,
        0,
        avoided=[names.index(name) for name in avoided],
        sizes=sizes,
    )
    mask = new_mask(
        session,
        examples,
        Replacer(intervention, compute_means(session.model, examples, session.budget)),
        aim,
        False,
    )
    mask.warm_start()
    for _ in range(aim.n_steps):
        mask.step()
    return Graph(scores=dict(zip(names, mask.scores(), strict=True))).ranked()


@pytest.mark.parametrize(
    ("intervention", "objective"),
    [("patching", "kl"), ("patching", "metric"), ("mean", "kl"), ("optimal", "kl")],
)
@pytest.mark.parametrize("knows_size", [False, True])
def test_it_finds_a_planted_circuit(intervention, objective, knows_size):
    model = planted.planted(0)
    edges, nodes = {*model.edges}, {*model.nodes}
    if intervention != "patching":  # the other question's answer is then replaced too, and KL sees that
        edges |= {f"input->{model.unrelated}<v>", f"{model.unrelated}->logits"}
        nodes.add(model.unrelated)
    for parts in (edges, nodes):
        sizes = [len(parts), 2 * len(parts)] * knows_size
        assert (
            set(ranking(model, intervention, parts is nodes, objective, sizes=sizes)[: len(parts)]) == parts
        )


@pytest.mark.parametrize("objective", ["kl", "metric"])
@pytest.mark.parametrize("splice", ["denoising", "noising"])
def test_under_a_splice_it_finds_what_all_paths_pass_through(splice, objective):
    model = planted.planted(0)
    assert ranking(model, splice, True, objective)[0] == model.copier


def test_avoiding_a_head_finds_its_backup():
    model = planted.planted(0, with_backup=True)
    usual, other = (ranking(model, "patching", True, avoided=x) for x in ([], [model.after_mlp]))
    assert other.index(model.backup) < other.index(model.after_mlp) > usual.index(model.after_mlp)


def test_one_mask_serves_every_size_and_the_report_sets_it_beside_what_it_avoids(lab, telling):
    first, second = MASK | {"edges": [10, 40], "target": 0.5}, MASK | {"avoid": "mask-40", "name": "other"}
    lab.run(
        circuits=[first, second, {"discover": "relp", "edges": 40}], interventions="patching", curves=True
    )
    assert len(lab.sql("SELECT DISTINCT list(loss) FROM training GROUP BY circuit")) == 2
    assert lab.sql("SELECT max(step) AS last FROM training") == [{"last": 12}]
    [row], edges = lab.sql("FROM alternatives"), {}
    for name in ("mask-40", "other-40"):
        edges[name] = {edge["edge"] for edge in lab.sql("FROM edges WHERE circuit = ?", name)}
    assert row["n_shared"] == len(edges["mask-40"] & edges["other-40"]) < len(edges["mask-40"]) / 2
    assert (row["avoided"], row["avoided_score"]) == (
        "mask-40",
        pytest.approx(lab.scores()["mask-40", "patching"]),
    )
    assert row["difference"] == pytest.approx(row["faithfulness"] - row["avoided_score"])

    points = lab.sql("FROM curves WHERE circuit = 'relp-40' AND ranking = 'signed' ORDER BY share")
    strips = (
        math.log(b["share"] / a["share"]) * (a["normalized"] + b["normalized"]) for a, b in pairwise(points)
    )
    [area] = lab.sql("FROM areas WHERE circuit = 'relp-40'")
    assert area["log_cpr"] == pytest.approx(sum(strips) / 2 / math.log(1000))

    Report(lab.store).save_html("page.html")
    page = (lab.folder / "page.html").read_text()
    assert 'data-plot="training-mask-10"' in page and "trained to avoid mask-40" in page
    assert "trained to avoid mask-40" in repr(Report(lab.store))
    assert lab.run() == (0, 5)


def test_only_the_trained_prompts_that_are_scored_again_get_baselines(lab, telling, monkeypatch):
    monkeypatch.setattr("circuitkit.study.training.MOST_TRAINED", 3)
    lab.run(circuits=[MASK], interventions="patching", n_examples=4)
    assert len(results.baseline_files(Folder(str(lab.store)).survey("baselines"))) == 4 + 3


@pytest.mark.parametrize("intervention", ["resample", "optimal"])
def test_a_killed_mask_resumes_to_the_same_scores(lab, telling, monkeypatch, briefly, intervention):
    def scores(**keys):
        lab.run(
            circuits=[MASK | {"intervention": intervention, "edges": [20, 40]}],
            interventions="patching",
            **keys,
        )
        return [row["score"] for row in lab.sql("FROM attributions ORDER BY name")]

    whole, step, taken = scores(), Mask.step, []

    def dying(mask):
        taken.append(len(mask.curve))
        if len(taken) == 8:
            raise KeyboardInterrupt
        step(mask)

    lab.store = lab.folder / "killed"
    monkeypatch.setattr(masks, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Mask, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        scores(store="killed")
    assert scores(store="killed") == whole
    assert taken == [*range(8), *range(7, 12)]
    assert scores(store="killed", seed=1) != whole


@pytest.mark.parametrize("backend", ["fast", "general"])
def test_a_mask_in_bfloat16_is_as_good(lab, telling, backend):
    found = {}
    for dtype in ("float32", "bfloat16"):
        model = {"name": str(lab.model), "dtype": dtype, "backend": backend}
        entry = MASK | {"steps": 30, "edges": [60, 120], "held_out": False}
        lab.run(
            model=model,
            circuits=[entry],
            interventions="patching",
            task={"path": "prompts.csv", "metric": "kl"},
        )
        found[dtype] = lab.scores()["mask-120", "patching"]
    assert found["bfloat16"] == pytest.approx(found["float32"], abs=0.1)
    assert found["bfloat16"] > 0.5


def test_overfitting_and_overshooting_are_said(lab, telling, caplog):
    openings = ("When", "Once", "After", "As", "If", "Since", "Before", "Then")
    entry = {"discover": "mask", "objective": "metric", "steps": 60, "edges": 120, "n_examples": 4}
    lab.run(circuits=[entry], interventions="patching")
    assert "The mask has overfitted" in caplog.text
    assert "overshoots" not in repr(Report(lab.store))
    # Four prompts, each with several corrupt ones for a narrow interval.
    lab.write(
        "prompts.csv",
        [row | {"corrupt": f"{x} {row['corrupt'][5:]}"} for row in telling[:4] for x in openings],
    )
    caplog.clear()
    lab.run(circuits=[entry | {"held_out": False, "n_examples": 32}], interventions="patching")
    assert "overfitted" not in caplog.text
    assert "it overshoots the model" in repr(Report(lab.store))


def test_every_option_of_a_mask_is_in_its_key(lab, telling):
    changes = [
        {},
        {"steps": 13},
        {"objective": "metric"},
        {"background": "m0"},
        {"avoid": "circuits/edges.json"},
    ]
    changes += [{"avoid": "circuits/heads.json"}, {"n_examples": 9}, {"edges": 5}, {"target": 0.5}]
    changes += [{"intervention": name} for name in INTERVENTIONS if name != "patching"]
    plans = [lab.plan(circuits=[MASK | change]) for change in changes]
    plans.append(lab.plan(circuits=[MASK], seed=1))
    plans.append(lab.plan(circuits=[MASK | {"intervention": "mean"}], mean={"over": "corrupt"}))
    assert len({plan.discoveries[0].key for plan in plans}) == len(plans)
    for_every_size = [
        MASK | {"edges": [], "target": 0.9},
        MASK | {"target": 0.5},
        MASK | {"edges": 5, "sparsity": 0.9},
    ]
    assert len({lab.plan(circuits=[entry]).discoveries[0].key for entry in for_every_size}) == 1
    with pytest.raises(InputError, match="only mask takes `avoid`"):
        lab.plan(circuits=[{"discover": "eap", "edges": 5, "avoid": "ioi"}])


def test_a_pipeline_trains_once_and_stability_trains_each_fold(lab, telling, briefly, monkeypatch):
    starts, start = [], Mask.warm_start
    monkeypatch.setattr(Mask, "warm_start", lambda mask: (starts.append(mask), start(mask)))
    pipe = Pipeline(lab.model, "prompts.csv", quiet=True)
    graph = pipe.discover("mask", nodes=5, steps=4, n_examples=8, avoid=Graph(nodes=["m0"]))
    pipe.evaluate(["ablation"])
    assert (len(graph.nodes), len(starts)) == (5, 1)
    pipe.evaluate(["patching", "stability"], n_stability_runs=2)
    assert len(starts) == 3
    assert lab.sql("FROM audit WHERE test = 'stability'")[0]["score"] is not None


def test_optimal_lowers_kl_and_trains_each_circuit_once_on_other_prompts(lab, telling, briefly, monkeypatch):
    trained, train = [], constants.train_constants

    def noting(model, load, prompts, circuits, *rest):
        trained.extend((circuit.key, {prompt.clean for prompt in prompts}) for circuit in circuits)
        return train(model, load, prompts, circuits, *rest)

    monkeypatch.setattr(constants, "train_constants", noting)
    keys = {"interventions": ["patching", "mean", "optimal"], "n_examples": 8}
    lab.run(task={"path": "prompts.csv", "metric": "kl"}, **keys)
    values, scored = lab.scores("y_circuit"), {example.clean for example in lab.plan().settings[0].examples}
    assert all(values[name, "optimal"] < 0.95 * values[name, "mean"] for name in ("heads", "edges"))
    assert [(len(prompts), prompts & scored) for _, prompts in trained] == [
        (16, set())
    ] * 3  # and the empty one
    assert lab.run(**keys) == (6, 0) and len(trained) == 3
    assert {row["intervention"] for row in lab.sql("FROM pillars")} == {"mean", "optimal"}

    with pytest.raises(InputError, match="Lower `n_examples`, or give other prompts"):
        lab.plan(interventions="optimal")
    lab.write("other.csv", [{"clean": f"So {row['clean']}"} for row in read_csv("prompts.csv")])
    assert len(lab.plan(interventions="optimal", mean={"path": "other.csv"}).settings[0].unscored) == 24
    with pytest.raises(InputError, match="some lack the position `s1`"):
        placed = str(lab.write("placed.txt", "m0@S1"))
        lab.plan(interventions="optimal", mean={"path": "other.csv"}, circuits=placed)
    assert len(lab.plan(task="ioi", interventions="optimal", n_examples=8).settings[0].unscored) == 256
    plans = [lab.plan(**keys | change) for change in ({}, {"seed": 1}, {"mean": {"path": "other.csv"}})]
    assert len({p.settings[0].keys.result(p.candidates[0].circuit, "optimal") for p in plans}) == 3


def test_a_task_with_few_prompts_spares_half_of_them(lab):
    plan = lab.plan(
        task="subject-verb", circuits=[{"discover": "mask", "edges": 40}], interventions="patching"
    )
    [discovery] = plan.discoveries
    assert len(discovery.examples) == pytest.approx(3200 / 2, abs=5)  # a draw may miss the last few
    assert len(plan.settings[-1].examples) > 100
