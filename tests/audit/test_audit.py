"""Each test of the audit, against the same circuits scored by name and the statistics worked out again."""

import io
import re
from itertools import combinations

import numpy
import pytest
from rich.console import Console
from scipy import stats

from circuitkit import Graph, Report
from circuitkit.audit import AUDIT
from circuitkit.circuits.shape import Shape
from circuitkit.engine.session import Session
from circuitkit.report import terminal
from circuitkit.steps.graphs import found_graphs
from circuitkit.steps.run import new_run
from tests.store.test_context import columns, paired
from tests.support.lab import EDGES, HEADS
from tests.support.statistics import picked

INNER = Shape(3, 4).names(nodes=True)
NODES = ["a0.h1", "m0", "a1.h2", "m1", "a2.h0", "m2"]
GROUPS = {"early": ["a0.h1", "m0"], "absent": ["a0.h0"]}


def audit(lab, circuit, test):
    return {row["detail"]: row for row in lab.sql("FROM audit WHERE circuit = ? AND test = ?", circuit, test)}


def test_each_test_against_named_circuits(lab, telling):
    def but(names, removed):
        return {"nodes": [name for name in names if name not in removed]}

    lab.write("c.json", {"nodes": NODES, "groups": GROUPS})
    lab.write("other.csv", telling[::2])
    lab.write("half.csv", telling[1::2])
    keys = {"interventions": "mean", "robustness": ["other.csv", {"path": "prompts.csv", "name": "same"}]}
    assert "minimality" in lab.cli("check", lab.study(circuits="c.json", audit="all", **keys)).out
    lab.run(circuits="c.json", audit="all", controls={"random": 8}, unrelated="half.csv", **keys)
    rows = {test: audit(lab, "c", test) for test in AUDIT}
    [controls], variants = lab.sql("FROM controls"), lab.sql("FROM variants")
    report = Report(lab.store)
    for text in (repr(report), report.markdown(), report.latex(), report._repr_html_()):
        assert [test for test in AUDIT if test not in text] == ["illusion"]  # which is for directions
        assert re.search("The evidence shows that the circuit|No test is passed", text)
    assert "Audit of c under mean ablation\n" in repr(report)
    screen = Console(file=io.StringIO(), force_terminal=True, width=80, color_system=None)
    terminal.show(report._summary, screen)
    assert max(map(len, screen.file.getvalue().splitlines())) <= 80
    before = lab.sql("FROM audit")
    assert lab.run() == (0, 1) and lab.record["derived_computed"] == 0
    assert lab.sql("FROM audit") == before
    assert re.search(
        r"\n all +[1-9][\d,]* +0 +0", "\n" + lab.cli("check", "study.yaml").out.replace("\nall", "\n all")
    )

    named = {"c": but(NODES, []), "rest": but(INNER, NODES), "c-early": but(NODES, GROUPS["early"])}
    named |= {"m-early": but(INNER, GROUPS["early"]), **{f"no-{node}": but(NODES, [node]) for node in NODES}}
    for name, content in named.items():
        lab.write(f"named/{name}.json", content)
    assert lab.run(circuits="named", interventions="mean")[0] == 0  # the audit's are in the same cache
    f, y = (
        {name: x for (name, _), x in lab.scores(column).items()} for column in ("faithfulness", "y_circuit")
    )
    (clean, _, own), (*_, rest) = columns(lab, "c"), columns(lab, "rest")

    expected = (f["rest"], numpy.mean((rest - clean) ** 2))
    assert picked(rows["necessity"][None], "score", "statistic") == pytest.approx(expected)
    expected = (abs(f["c-early"] - f["m-early"]), y["c-early"], y["m-early"])
    assert picked(rows["completeness"]["early"], "score", "statistic", "reference") == pytest.approx(expected)
    assert rows["completeness"]["nothing removed"]["score"] == pytest.approx(abs(1 - f["c"]), abs=1e-4)
    assert picked(rows["completeness"].pop("absent"), "score", "outcome") == (None, "not applicable")
    assert rows["completeness"][None]["score"] == max(row["score"] for row in rows["completeness"].values())
    assert len(rows["completeness"]) == 12
    assert {row["n_examples"] for row in variants if row["variant"].startswith("greedy-0 step")} == {12}
    changes = {node: f[f"no-{node}"] - f["c"] for node in NODES}
    assert rows["minimality"].pop(None)["score"] == sum(abs(change) < 0.01 for change in changes.values()) / 6
    assert {node: row["score"] for node, row in rows["minimality"].items()} == pytest.approx(changes)
    assert rows["minimality"]["m0"]["statistic"] == pytest.approx(abs(f["c-early"] - f["no-a0.h1"]))
    k = int((own > clean).sum())
    p = sum(stats.binom.pmf(j, 24, 0.6) for j in range(25) if abs(j - 12) >= abs(k - 12))
    interval = stats.binomtest(k, 24).proportion_ci(method="wilson")
    expected = (k / 24, *interval, p)
    assert picked(rows["equivalence"][None], "score", "ci_low", "ci_high", "p_value") == pytest.approx(
        expected, abs=1e-7
    )
    tracked = stats.pearsonr(rest, clean)
    expected = (tracked.statistic, *tracked.confidence_interval())
    assert picked(rows["independence"][None], "score", "ci_low", "ci_high") == pytest.approx(expected)
    drawn = [
        x["faithfulness"] for x in variants if x["role"] == "baselines" and x["variant"].startswith("random")
    ]
    assert drawn[:8] == controls["random_scores"]
    assert picked(rows["baselines"][None], "score", "n_draws") == pytest.approx(
        (f["c"] - numpy.mean(drawn), len(drawn))
    )
    assert {"half kept", "50% of the model"} <= rows["baselines"].keys()
    for test in ("stability", "generalization"):
        assert picked(rows[test][None], "score", "outcome") == (None, "not applicable")
    assert set(rows["robustness"]) == {None, "other", "same"}
    lab.run(circuits="named/rest.json", interventions="mean", task="half.csv")
    assert rows["specificity"][None]["score"] == pytest.approx(lab.scores()["rest", "mean"] - f["rest"])
    for row in before:
        assert (row["outcome"] == "inconclusive") == bool(row["n_needed"]) == ("would decide" in row["note"])


def test_rounds_survive_a_fresh_run_and_a_value_that_is_lost(lab, telling):
    keys = {
        "circuits": "circuits/edges.json",
        "interventions": "patching",
        "audit": ["necessity", "completeness"],
    }
    lab.run(**keys)
    before, n_derived = lab.sql("FROM audit"), lab.record["derived_computed"]
    assert "overlapping" in {row["detail"] for row in before}
    for change in (
        lambda: max((lab.store / "results").iterdir()).unlink() or lab.run(),
        lambda: lab.run(fresh=True),
    ):
        change()
        assert 0 < lab.record["derived_computed"] <= n_derived
        assert [row["score"] for row in lab.sql("FROM audit")] == pytest.approx(
            [x["score"] for x in before], abs=1e-4
        )


def test_check_counts_a_circuit_that_is_yet_to_be_found(lab, telling):
    found = {"discover": "eap", "nodes": 5, "n_examples": 12}
    keys = {"circuits": found, "interventions": "patching", "knockouts": True}
    shown = lab.cli("check", lab.study(**keys, audit=["necessity", "minimality"])).out
    assert re.search(r"knockout +0 +6 +72\b", shown)
    assert re.search(r"necessity +0 +9 to 101 +108 to 1,212", shown)
    lab.run()
    assert 9 <= len(lab.sql("FROM variants WHERE role = 'necessity'")) <= 101


def test_another_tasks_own_circuit(lab, telling):
    lab.write("half.csv", telling[::2])
    lab.write("own.json", {"nodes": INNER[:-1]})
    keys = {"circuits": "circuits/heads.json", "interventions": "patching"}
    lab.run(**keys, generalization={"path": "half.csv", "circuit": "own.json"})
    row = audit(lab, "heads", "generalization")["half"]
    lab.run(task="half.csv", circuits=["circuits/heads.json", "own.json"], interventions="patching")
    ours, theirs = lab.scores().values()
    assert picked(row, "statistic", "reference") == pytest.approx((ours / theirs, theirs))
    failed = lab.cli("check", lab.study(**keys, generalization={"path": "half.csv", "circuit": "gone.json"}))
    assert (failed.status, "`circuit: gone.json` of half" in failed.err) == (2, True)

    lab.write("first.csv", telling[:12])
    lab.write("second.csv", telling[12:])
    found = {"discover": "eap", "nodes": 12}
    lab.run(
        task=["first.csv", "second.csv"],
        circuits=found,
        interventions="patching",
        generalization="second.csv",
    )
    [row] = lab.sql("FROM audit WHERE task = 'first' AND detail = 'second'")
    assert row["reference"] == pytest.approx(lab.sql("FROM scores WHERE task = 'second'")[0]["faithfulness"])


def test_the_circuit_of_largest_weights(lab, telling):
    from transformers import AutoModelForCausalLM

    layers = AutoModelForCausalLM.from_pretrained(lab.model).requires_grad_(False).transformer.h
    squares = {
        f"m{n}": x.mlp.c_fc.weight.square().sum() + x.mlp.c_proj.weight.square().sum()
        for n, x in enumerate(layers)
    }
    for n, layer in enumerate(layers):
        heads = layer.attn.c_attn.weight.view(24, 3, 4, 6).square().sum(
            (0, 1, 3)
        ) + layer.attn.c_proj.weight.view(4, -1).square().sum(1)
        squares |= {f"a{n}.h{h}": value for h, value in enumerate(heads)}
    ranked = sorted(squares, key=lambda name: -squares[name])
    lab.write(
        "circuits/heavy.json",
        {"nodes": [n for n in ranked if n[0] == "m"][:2] + [n for n in ranked if n[0] == "a"][:4]},
    )
    lab.run(audit="baselines", interventions="zero")
    assert picked(audit(lab, "heads", "baselines")["weight norms"], "score", "ci_low", "ci_high") == paired(
        lab, "heads", "heavy"
    )
    assert audit(lab, "edges", "baselines")["weight norms"]["score"] is not None


def test_other_tasks(lab, telling):
    lab.write("large.json", {"nodes": [*INNER[:-3], "m2@S1", "m2@end"]})
    lab.write("half.csv", telling[::2])
    lab.write("unplaced.csv", [{k: v for k, v in row.items() if k != "pos_S1"} for row in telling])
    lab.run(circuits="large.json", interventions="patching", task=["prompts.csv", "half.csv"])
    here, there = (row["faithfulness"] for row in lab.sql("FROM scores"))
    assert re.search(r"circuit +task +patching[^$]*large +prompts [^$]*large +half ", repr(Report(lab.store)))
    same = {"path": "prompts.csv", "name": "same"}
    lab.run(
        circuits="large.json",
        interventions="patching",
        robustness=["half.csv", same],
        generalization="unplaced.csv",
    )
    rows = audit(lab, "large", "robustness")
    assert {name: row["score"] for name, row in rows.items()} == pytest.approx(
        {"half": there / here, "same": 1, None: min(1, there / here)}
    )
    rows = audit(lab, "large", "generalization")
    assert {row["outcome"] for row in rows.values()} == {"not applicable"}
    assert "no column `pos_s1`" in rows["unplaced"]["note"]
    assert len(lab.sql("FROM prompts")) == 24


def test_built_in_tasks_bring_their_rewordings(lab):
    plan = lab.plan(task=["ioi", "greater-than", "subject-verb"], audit="all", n_examples=64)
    related = [
        [s.task.label for others in tests.values() for s, _ in others] for tests in plan.related.values()
    ]
    assert related == [
        ["ioi-reworded", "ioi-flipped", "ioi-animals", "subject-verb"],
        ["greater-than-reworded", "subject-verb"],
        ["subject-verb-reworded", "ioi"],
    ]
    for setting in [s for others in next(iter(plan.related.values())).values() for s, _ in others][:3]:
        for e in setting.examples:
            assert [e.clean[1 + e.positions[name]] for name in ("io", "s1", "s2")] == [
                *e.correct,
                *e.incorrect * 2,
            ]


def test_stability_needs_no_new_gradients(lab, telling, monkeypatch):
    keys = {"circuits": [{"discover": "eap", "edges": 30, "n_examples": 12}], "interventions": "patching"}
    lab.run(**keys)
    monkeypatch.delattr(Session, "attributions")
    lab.run(**keys, audit="stability")
    rows, run = audit(lab, "eap-30", "stability"), new_run(lab.plan())
    [found] = run.plan.discoveries
    graphs = [found_graphs(run, found, key)["eap-30"] for key in found.folds(run.study)]
    assert sorted(number for fold in found.folds(run.study).values() for number in fold) == [*range(12)]
    pairs = list(combinations(graphs, 2))
    headline = rows.pop(None)
    assert len(pairs) == 10
    assert (
        0
        < headline["score"]
        == pytest.approx(numpy.mean([len(a.edges & b.edges) / len(a.edges | b.edges) for a, b in pairs]))
    )
    assert headline["score"] < 1
    spearman = numpy.mean(
        [stats.spearmanr([*a.scores.values()], [*b.scores.values()]).statistic for a, b in pairs]
    )
    assert headline["statistic"] == pytest.approx(spearman)
    assert all(row["score"] == sum(edge in graph.edges for graph in graphs) / 5 for edge, row in rows.items())


def test_a_test_that_cannot_decide_says_why(lab):
    lab.run(audit=["equivalence", "minimality"], interventions="zero")
    assert {row["outcome"] for row in lab.sql("FROM audit")} == {"inconclusive"}
    assert audit(lab, "edges", "minimality")[None]["note"].count("Of its 5 edges") == 1
    lab.run(audit=["equivalence", "minimality"], interventions="zero", degenerate_below=100)
    assert [picked(row, "score", "outcome") for row in lab.sql("FROM audit")] == [
        (None, "not applicable")
    ] * 4


@pytest.mark.parametrize("family", ["gpt2", "pythia"])
def test_edges_and_overlap(lab, family):
    from tests.support.models import save_model

    lab.run(model=str(save_model(lab.folder / "model", family)), interventions="zero")
    shape = Shape(3, 4, parallel=family == "pythia")
    a, b = (Graph(**content).fit(shape, 24) for content in (EDGES, HEADS))
    for name, circuit in (("edges", a), ("heads", b)):
        assert sorted(row["edge"] for row in lab.sql("FROM edges WHERE circuit = ?", name)) == sorted(
            circuit.edge_names()
        )
    row, shared = lab.sql("FROM overlap")[0], len({*a.edge_names()} & {*b.edge_names()})
    by_chance = a.n_edges * b.n_edges / shape.n_edges
    expected = (
        1 / 7,
        shared / (a.n_edges + b.n_edges - shared),
        0.8 / 7.2,
        by_chance / (a.n_edges + b.n_edges - by_chance),
    )
    assert picked(row, "node_iou", "edge_iou", "node_chance", "edge_chance") == pytest.approx(expected)
