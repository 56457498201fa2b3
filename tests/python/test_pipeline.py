"""`Pipeline` and `evaluate_circuit`."""

import shutil

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from transformers import AutoModelForCausalLM

from circuitkit import Graph, InputError, Pipeline, evaluate_circuit
from circuitkit.engine.replacement import Replacer
from circuitkit.flows.executor import Submit
from tests.support.lab import EDGES, HEADS, PROMPTS, query, read_csv
from tests.support.models import NATIVE, gpt2_tokenizer, native_config, randomized, small_tokenizer

CIRCUIT = "circuits/heads.json"


def test_a_pipeline_shares_the_store_with_a_study(lab):
    lab.run()
    [expected] = lab.sql("FROM pillars WHERE circuit = 'heads' AND intervention = 'mean'")
    for task, circuit in [("prompts.csv", CIRCUIT), (read_csv(PROMPTS), Graph(**HEADS))]:
        pipe = Pipeline(lab.model, task=task, circuit=circuit, output_dir="results", device="cpu")
        assert pipe.evaluate() is pipe.report
        for name in ("patching_score", "ablation_score", "verdict", "intervention"):
            assert getattr(pipe.report, name) == expected[name]
        assert lab.sql("FROM runs")[-1]["computed"] == 0


def test_one_pillar_and_its_default_ablation(lab):
    pipe = Pipeline(lab.model, task="ioi", circuit=CIRCUIT)
    report = pipe.evaluate(pillars=["ablation"], n_examples=12)
    assert (report.intervention, report.patching_score, report.verdict) == ("mean-positional", None, None)
    assert report.scores["mean-positional"]["n_examples"] == 12
    config = {"model": {"name": lab.model}, "task": "ioi", "circuit": CIRCUIT}
    same = evaluate_circuit(config | {"eval": {"pillars": ["ablation"], "n_examples": 12}})
    assert same.ablation_score == report.ablation_score
    assert pipe.evaluate("ablation", 12, "zero").ablation_score != report.ablation_score
    assert pipe.evaluate("patching", 12).ablation_score is None


def test_precision(lab):
    scores = [
        Pipeline(lab.model, "prompts.csv", CIRCUIT, precision=precision).evaluate().scores["patching"]
        for precision in ("float32", "bf16")
    ]
    assert 0 < abs(scores[0]["y_circuit"] - scores[1]["y_circuit"]) < 0.05


def test_discover_then_evaluate(lab):
    pipe = Pipeline(lab.model, task="ioi")
    graph = pipe.discover(algorithm="eap-ig", level="edge", n_examples=16, edges=100)
    score = pipe.evaluate(n_examples=10).scores["patching"]
    assert (score["n_edges"], score["n_edges_listed"]) == (len(graph.edges), 100)
    assert {row["example"] for row in lab.sql("FROM examples")} == set(range(16, 26))
    assert len(list((lab.store / "graphs").iterdir())) == 1
    assert len(pipe.discover("eap", "node", 16, sparsity=0.4).nodes) == 9


def test_graphs_in_memory_are_told_apart(lab):
    for circuit in (Graph(**HEADS), Graph(nodes=["m0"]), Graph.from_file(CIRCUIT), Graph(**HEADS)):
        Pipeline(lab.model, "prompts.csv", circuit).evaluate("patching")
    first, second, third, fourth = (row["circuit"] for row in lab.sql("FROM history"))
    assert (first == fourth != second) and third == "heads"


def test_an_edit_stands_beside_its_circuit_on_the_same_examples(lab, telling):
    pipe = Pipeline(lab.model, "prompts.csv", split={"shuffle": False})
    found = pipe.discover(edges=60)
    edit = found - Graph(nodes=["m0"])
    report = pipe.evaluate(intervention=["mean", "zero"], beside={"no m0": edit})
    assert (list(report.scores), report.intervention) == (["patching", "zero", "mean"], "mean")
    assert {row["example"] for row in lab.sql("FROM examples")} == set(range(12, 24))
    pipe.circuit = edit
    alone = pipe.evaluate().ablation_score
    assert report.edits["no m0"]["mean"]["difference"] == pytest.approx(alone - report.ablation_score)
    assert lab.sql("FROM runs")[-1]["computed"] == 0


def test_the_audits_scores(lab, telling):
    pipe = Pipeline(lab.model, "prompts.csv")
    pipe.discover("eap", nodes=12)
    names = ("stability_score", "robustness_score", "baseline_comparison", "generalization_score")
    assert [getattr(pipe.evaluate(), name) for name in names[:1]] == [None]
    assert [getattr(pipe.report, name) for name in names] == [None] * 4
    report = pipe.evaluate("all", n_stability_runs=3, target_task=telling[12:], robustness="prompts.csv")
    rows = {r["test"]: r for r in lab.sql("FROM audit WHERE detail IS NULL AND intervention = 'patching'")}
    assert len(rows) == 10
    assert "Over 3 folds" in rows["stability"]["note"]
    expected = [rows[test]["score"] for test in ("stability", "robustness", "baselines", "generalization")]
    assert [getattr(report, name) for name in names] == pytest.approx(expected)
    assert None not in expected


def test_evaluate_circuit_discovers(lab):
    discovery = {"algorithm": "eap", "task": "prompts.csv", "level": "node", "n_examples": 4}
    score = evaluate_circuit({"model": lab.model, "discovery": discovery}).scores["patching"]
    assert (score["n_nodes"], score["n_examples"]) == (11, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval": {"pillars": ["stable"]}}, "unknown pillar"),
        ({"eval": {"intervention": "patching"}}, "not an ablation"),
        ({"eval": {"pillars": "patching", "intervention": "zero"}}, "not asked for"),
        ({"evaluate": {}}, "Did you mean 'eval'"),
        ({"circuit": None}, "either `circuit` or `discovery`"),
        ({"circuit": "circuits"}, "has 2 circuits, and a pipeline has one"),
        ({"output_dir": "nosuch://bucket/x"}, "cannot be on `nosuch://`"),
        ({"eval": {"n_stability_runs": 3}}, "is for the test `stability`"),
        ({"precision": "float16"}, "dtype"),
        ({"task": [{"clean": "a"}]}, "no column `corrupt`"),
    ],
)
def test_refusals(lab, keys, message):
    with pytest.raises(InputError, match=message):
        evaluate_circuit({"model": lab.model, "task": "ioi", "circuit": CIRCUIT} | keys)
    assert not lab.store.exists()


def test_in_a_notebook_with_no_server(lab):
    cells = [
        "from circuitkit import Pipeline\n"
        f"Pipeline({str(lab.model)!r}, 'prompts.csv', {CIRCUIT!r}).evaluate()",
        "import sys\n'prefect' in sys.modules",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300).execute()
    report, imported = (cell.outputs[-1].data for cell in notebook.cells)
    assert "<svg" in report["text/html"]
    assert "patching" in report["text/plain"]
    assert imported["text/plain"] == "False"


def test_a_model_that_the_caller_holds(lab):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(lab.model).train(), gpt2_tokenizer()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    expected = Pipeline(lab.model, "prompts.csv", CIRCUIT).evaluate().ablation_score
    pipe = Pipeline(model, "prompts.csv", CIRCUIT, tokenizer=tokenizer)
    assert [pipe.evaluate().ablation_score for _ in range(2)] == pytest.approx([expected] * 2, abs=1e-4)
    assert model.training and all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] += 1
    assert pipe.evaluate().ablation_score != pytest.approx(expected, abs=1e-4)
    assert [row["computed"] for row in lab.sql("FROM runs")] == [2, 2, 0, 2]
    with pytest.raises(InputError, match="no tokenizer"):
        Pipeline(model, "prompts.csv", CIRCUIT).evaluate()


@pytest.mark.parametrize("name", NATIVE)
def test_transformer_lens_s_own_models(lab, name):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_native(native_config(name, len(tokenizer := small_tokenizer())))
    pipe = Pipeline(randomized(model), "prompts.csv", tokenizer=tokenizer)
    graph = pipe.discover("eap", sparsity=0, held_out=False)
    assert len(graph.node_names) == (12 if name == "attn-only" else 15)
    assert pipe.evaluate(beside={"less": graph - Graph(nodes=["a0.h0"])}).ablation_score == pytest.approx(
        1, abs=1e-3
    )
    assert lab.sql("FROM overlap")[0]["edge_iou"] == pytest.approx(lab.sql("FROM overlap")[0]["edge_chance"])


@pytest.mark.parametrize("intervention", ["patching", "mean-positional"])
def test_score_is_what_a_study_gives_and_stores_it(lab, telling, intervention, monkeypatch):
    graphs = [Graph(**HEADS), Graph(**HEADS) - Graph(nodes=["m2"]), Graph(**EDGES), Graph(nodes=["m0", "m1"])]
    pipe, runs, run = Pipeline(lab.model, "prompts.csv", graphs[0]), [], Replacer.run
    monkeypatch.setattr(Replacer, "run", lambda *arguments: runs.append(1) or run(*arguments))
    scores = [pipe.score(intervention=intervention), pipe.score(graphs[1], intervention)]
    scores += pipe.score([*graphs[2:], graphs[0], CIRCUIT], intervention)
    assert len(runs) == 1
    assert scores[0] == scores[4] == scores[5] != scores[1]
    assert (float(scores[0]), pipe.score([])) == (scores[0].faithfulness, [])
    for number, graph in enumerate(graphs):
        graph.to_json(f"edits/{number}.json")
    assert lab.run(circuits="edits", interventions=intervention) == (0, 4)
    lab.run(circuits="edits", interventions=intervention, store="cold")
    expected = query("cold", "SELECT faithfulness, ci_low, ci_high FROM scores ORDER BY circuit")
    assert [score._asdict() for score in scores[:4]] == [pytest.approx(row, abs=1e-4) for row in expected]


def test_score_follows_the_model_the_prompts_and_the_means(lab, telling):
    model = AutoModelForCausalLM.from_pretrained(lab.model)
    pipe, seen = Pipeline(model, "prompts.csv", tokenizer=gpt2_tokenizer()), []
    changes = [
        lambda: None,
        lambda: model.transformer.h[0].mlp.c_proj.weight.data.mul_(2),
        lambda: lab.write("prompts.csv", telling[4:]),
    ]
    for number, change in enumerate(changes):
        change()
        for over in ("clean", "corrupt"):
            cold = Pipeline(model, "prompts.csv", tokenizer=gpt2_tokenizer(), output_dir=f"{number}{over}")
            warm, expected = (one.score(CIRCUIT, "mean", mean={"over": over}) for one in (pipe, cold))
            assert warm == pytest.approx(expected, abs=1e-5)
            seen.append(warm.faithfulness)
    assert len(set(seen)) == 6


def test_a_discovered_circuit_is_shrunk_and_scored_on_other_examples(lab, telling):
    pipe = Pipeline(lab.model, "prompts.csv", metric="kl", split={"shuffle": False})
    large = pipe.discover(n_examples=8, target=0.9)
    small = pipe.discover("shrink")
    assert small.edges < large.edges
    score = pipe.score(small)
    assert {row["example"] for row in lab.sql("FROM examples")} == set(range(8, 24))
    assert pipe.evaluate("patching").patching_score == score.faithfulness
    pipe.discover("shrink", n_examples=4, start=large, target=0.5)
    pipe.evaluate("patching")
    assert {row["example"] for row in lab.sql("FROM examples")} == set(range(8, 24))


def test_score_warns_once_and_every_run_records_it(lab, telling, caplog):
    pipe = Pipeline(
        lab.model, "prompts.csv", columns={"correct": "incorrect_idx", "incorrect": "correct_idx"}
    )
    first, again = pipe.score(CIRCUIT), pipe.score(CIRCUIT)
    assert again == pytest.approx(first, abs=1e-12)
    assert caplog.text.count("the status is `inverted`") == 1
    assert all("inverted" in " ".join(row["warnings"]) for row in lab.sql("FROM runs"))


def test_score_tells_no_nodes_from_no_edges(lab, telling):
    """The first keeps the edge from the input to the logits."""
    Pipeline(lab.model, "prompts.csv").score([Graph(nodes=[]), Graph(edges=[])])
    assert [row["n_edges"] for row in lab.sql("FROM scores")] == [1, 0]


def test_a_score_that_is_removed_before_it_is_read_is_an_error(lab, telling, monkeypatch):
    monkeypatch.setattr(Submit, "report", lambda *given: shutil.rmtree(lab.store / "results"))
    with pytest.raises(InputError, match="Score again"):
        Pipeline(lab.model, "prompts.csv").score(Graph(nodes=["m0"]))
