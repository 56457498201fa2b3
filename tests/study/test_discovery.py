"""Finding circuits, from the command line and inside a study."""

import pytest

from circuitkit import Graph, InputError
from tests.support.lab import ROOT
from tests.support.models import GPT2, pretrained

NODES = [f"a{layer}.h{head}" for layer in range(3) for head in range(4)] + ["m0", "m1", "m2"]


def discover(lab, *options):
    outcome = lab.cli("discover", "study.yaml", "--out", "found.json", *options)
    assert outcome.status == 0, outcome.err
    return Graph.from_json("found.json")


def test_sizes_select_from_scores_that_are_computed_once(lab):
    scored = discover(lab, "--method", "eap")
    assert (len(scored.scores), scored.edges) == (262, None)
    written = {path: path.stat().st_mtime_ns for path in (lab.store / "graphs").iterdir()}
    assert discover(lab, "--method", "eap", "--edges", 40) == scored.top_n(40)
    assert discover(lab, "--method", "eap", "--edges", 40, "--greedy") == scored.greedy(40)
    assert {path: path.stat().st_mtime_ns for path in (lab.store / "graphs").iterdir()} == written
    assert discover(lab, "--steps", 1).scores == pytest.approx(scored.scores)
    assert discover(lab).scores != pytest.approx(scored.scores)


def test_a_node_scores_the_sum_of_its_edges(lab):
    edges, nodes = discover(lab).scores, discover(lab, "--level", "node").scores
    sums = {node: sum(v for edge, v in edges.items() if edge.startswith(f"{node}->")) for node in NODES}
    assert nodes == pytest.approx(sums, abs=1e-8)  # the nodes' sums are taken in float32


@pytest.mark.parametrize(("metric", "sign"), [("logit_diff", 1), ("kl", -1)])
def test_exact_is_the_loss_from_patching_each_node(lab, metric, sign):
    lab.write("full.json", {"nodes": NODES})
    task = {"path": "prompts.csv", "metric": metric}
    lab.run(task=task, circuits="full.json", interventions="patching", knockouts=True)
    [whole], rows = lab.sql("FROM scores"), lab.sql("FROM variants WHERE variant <> 'complement'")
    expected = {row["variant"]: sign * (whole["y_clean"] - row["y_circuit"]) for row in rows}
    assert discover(lab, "--method", "exact", "--n-examples", 8).scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("metric", "sign"), [("logit_diff", 1), ("kl", -1)])
def test_exact_is_the_loss_from_patching_each_edge(lab, metric, sign):
    lab.study(task={"path": "prompts.csv", "metric": metric})
    scores = discover(lab, "--method", "exact", "--level", "edge", "--n-examples", 8).scores
    assert len(scores) == 262
    for number, edge in enumerate(some := list(scores)[::9]):
        lab.write(f"less/{number:02}.json", {"edges": [name for name in scores if name != edge]})
    entries = ["less", {"discover": "exact", "edges": 50, "held_out": False}]
    lab.run(task={"path": "prompts.csv", "metric": metric}, circuits=entries, interventions="patching")
    *rows, found = lab.sql("FROM scores ORDER BY circuit")
    expected = [sign * (row["y_clean"] - row["y_circuit"]) for row in rows]
    assert [scores[edge] for edge in some] == pytest.approx(expected, abs=1e-5)
    assert max(map(abs, expected)) > 1e-3
    assert found["circuit"] == "exact-edges-50"


def test_a_target_is_reached(lab):
    lab.study(task={"path": "prompts.csv", "metric": "kl"})
    assert len(discover(lab, "--target", 0.9, "--n-examples", 8).edges) < 262
    found = {"path": "found.json", "held_out": False}
    lab.run(task={"path": "prompts.csv", "metric": "kl"}, circuits=found, interventions="patching")
    assert 0.9 <= lab.sql("FROM scores")[0]["faithfulness"] < 0.99


def test_a_study_scores_what_it_finds_on_other_examples(lab):
    first_rows = {"split": {"shuffle": False}}
    outcome = lab.cli("run", lab.study(circuits=[{"discover": "eap-ig", "edges": [60, 120]}], **first_rows))
    assert "on examples 0 to 3 (4 pairs), and is scored on other examples" in outcome.out
    assert {row["example"] for row in lab.sql("FROM examples")} == {4, 5, 6, 7}
    assert [row["circuit"] for row in lab.sql("FROM circuits")] == ["eap-ig-60", "eap-ig-120"]
    assert lab.run(circuits=[{"discover": "eap-ig", "edges": [60, 120, 200]}], **first_rows) == (4, 8)
    assert len(list((lab.store / "graphs").iterdir())) == 1
    lab.run(circuits=[{"discover": "eap-ig", "edges": 60, "held_out": False}])
    assert lab.sql("FROM scores")[0]["n_examples"] == 8


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("accuracy", (), "no gradient"),
        ("kl", ("--method", "eap"), "gradient of 0"),
        ("logit_diff", ("--edges", 999), "has 262 edges"),
        ("logit_diff", ("--method", "acdc"), "searches with a `threshold`"),
        ("logit_diff", ("--method", "acdc", "--threshold", 1, "--edges", 9), "no other size"),
        ("logit_diff", ("--method", "acdc", "--threshold", 1, "--level", "node"), "edges only"),
        ("logit_diff", ("--method", "shrink", "--target", 0.5), "needs `start`"),
        ("logit_diff", ("--method", "shrink", "--target", 0.5, "--start", "none.json"), "matches no circuit"),
        ("logit_diff", ("--method", "shrink", "--target", 0.5, "--start", "circuits"), "matches 2 files"),
        (
            "logit_diff",
            ("--method", "shrink", "--target", 0.5, "--start", "circuits/heads.json"),
            "no positions",
        ),
        ("logit_diff", ("--start", "circuits/edges.json"), "only shrink"),
        ("logit_diff", ("--method", "eap", "--steps", 3), "only das, eap-ig and mask take `steps`"),
        ("logit_diff", ("--greedy",), "`greedy` grows"),
    ],
)
def test_refusals(lab, metric, options, message):
    study = lab.study(task={"path": "prompts.csv", "metric": metric})
    outcome = lab.cli("discover", study, "--out", "found.json", *options)
    assert outcome.status == 2
    assert message in outcome.err
    assert not lab.store.exists()


@pretrained
def test_eap_ig_finds_the_benchmark_circuit(lab):
    workload = ROOT / "benchmarks/workload"
    lab.study(model=GPT2, task=str(workload / "prompts.csv"), split={"shuffle": False})
    theirs = Graph.from_json(workload / "circuits/top-324.json").edges
    assert len(theirs & set(discover(lab, "--n-examples", 32).ranked()[:324])) >= 0.9 * len(theirs)


@pytest.mark.parametrize("entry", [{"discover": "exact", "nodes": 3}, {"discover": "acdc", "threshold": 0.1}])
def test_single_effects_are_not_measured_in_bfloat16(lab, entry):
    with pytest.raises(InputError, match=r"bfloat16's rounding is larger .* in float32"):
        lab.plan(model={"name": str(lab.model), "dtype": "bfloat16"}, circuits=entry)


def test_scores_that_are_summed_in_one_array_are_the_same(lab, telling, monkeypatch):
    def found():
        lab.run(
            True, circuits=[{"discover": "eap-ig", "edges": 40, "greedy": True}], interventions="patching"
        )
        return {row["name"]: row["score"] for row in lab.sql("FROM attributions")}, lab.scores()

    scores, faithfulness = found()
    monkeypatch.setattr("circuitkit.circuits.catalog.MOST_NAMED", 10)
    assert found() == (pytest.approx(scores, abs=1e-5), pytest.approx(faithfulness, abs=1e-4))
    assert any(b"score_table" in path.read_bytes() for path in (lab.store / "graphs").iterdir())
