"""What `circuitkit run` reports, records and refuses."""

import asyncio
import time

import pytest

from tests.support.lab import PROMPTS, contents, read_csv
from tests.support.models import gpt2_tokenizer, save_model

NAN = "def nan(logits, clean, lengths, labels):\n    return (logits - clean)[:, -1, 0].mul(1e6).exp()\n"


def test_the_report_goes_to_stdout_and_the_run_is_recorded(lab, telling):
    outcome = lab.cli("run", "study.yaml")
    assert outcome.status == 0
    for score in lab.sql("FROM scores"):
        assert f"{score['faithfulness']:z.2f}" in outcome.out
    assert "pruned from 6" in outcome.out
    assert [
        line for line in outcome.err.splitlines() if "100%" not in line and "empty circuit" not in line
    ] == []
    [run] = lab.sql("SELECT *, versions->>'torch' AS torch, resolved->>'seed' AS seed FROM runs")
    assert (run["study"], run["status"], run["computed"], run["seed"]) == ("study", "finished", 8, "0")
    assert run["device"][:3] in ("cpu", "cud")
    assert run["torch"]
    assert run["models"][0]["revision"]
    assert lab.cli("report").out == outcome.out


def prefect_record(name, n_runs):
    """The state of each flow run and of its tasks, and the artifacts, once the server has stored them."""
    from prefect import get_client

    async def read():
        async with get_client() as client:
            flows = sorted(await client.read_flow_runs(), key=lambda flow: flow.created)
            tasks, artifacts = await client.read_task_runs(), await client.read_artifacts()
        return [
            (
                flow.state_name,
                {task.name.split(":")[0]: task.state_name for task in tasks if task.flow_run_id == flow.id},
                [artifact.data for artifact in artifacts if artifact.flow_run_id == flow.id],
            )
            for flow in flows
            if flow.name == name
        ]

    for _ in range(300):
        runs = asyncio.run(read())
        if [tasks.get("report") for _, tasks, _ in runs] == ["Completed"] * n_runs:
            break
        time.sleep(0.1)
    return runs


def test_the_server_shows_each_run_task_by_task(lab):
    study = lab.study(interventions=["patching", "mean"]).rename("On {the} server.yaml")
    assert [lab.cli("run", study).status for _ in range(2)] == [0, 0]
    first, second = prefect_record(study.stem, 2)
    steps = ("baselines", "means", "patching", "mean")
    assert first[:2] == ("Completed", dict.fromkeys([*steps, "report"], "Completed"))
    assert second[:2] == ("Completed", dict.fromkeys(steps, "Cached") | {"report": "Completed"})
    assert "| heads |" in first[2][0]
    assert lab.cli("discover", study, "--method", "eap", "--out", "found.json").status == 0
    assert [row["command"] for row in lab.sql("FROM runs")] == ["run", "run", "discover"]
    assert len(lab.sql("FROM scores")) == 4
    assert len(lab.sql("FROM attributions")) == 262


def test_degenerate_baselines_warn_and_give_zero(lab):
    lab.write("prompts.csv", [row | {"corrupt": row["clean"]} for row in read_csv(PROMPTS)])
    assert "degenerate" in lab.cli("run", "study.yaml").err
    found = lab.sql("SELECT DISTINCT status, faithfulness, band FROM scores")
    assert found == [{"status": "degenerate", "faithfulness": 0.0, "band": None}]
    assert lab.sql("SELECT DISTINCT verdict FROM pillars") == [{"verdict": None}]


def test_swapping_the_answers_inverts_and_keeps_f(lab, telling, caplog):
    lab.run()
    before = lab.sql("FROM scores")
    lab.run(task={"path": "prompts.csv", "columns": {"correct": "incorrect_idx", "incorrect": "correct_idx"}})
    after = lab.sql("FROM scores")
    assert {before[0]["status"], after[0]["status"]} == {"ok", "inverted"}
    assert [s["faithfulness"] for s in after] == pytest.approx([s["faithfulness"] for s in before])
    assert "inverted" in caplog.text


def test_the_degenerate_threshold_is_settable(lab):
    lab.run(degenerate_below=100)
    assert {row["status"] for row in lab.sql("FROM scores")} == {"degenerate"}


def test_a_value_that_is_not_finite_is_an_error_and_no_score(lab):
    lab.write("metrics.py", NAN)
    outcome = lab.cli("run", lab.study(task={"path": "prompts.csv", "metric": "metrics:nan"}))
    assert outcome.status == 1
    broken = lab.sql("SELECT DISTINCT faithfulness, ci_low, band FROM scores WHERE status = 'error'")
    assert broken == [{"faithfulness": None, "ci_low": None, "band": None}]
    assert "NaN or infinite" in lab.sql("FROM failures")[0]["cause"]


def test_keep_going_scores_the_others(lab):
    lab.write("circuits/broken.json", '{"nodes": [')
    lab.write("circuits/large.txt", "a9.h9")
    assert lab.cli("run", "study.yaml").status == 2
    assert not lab.store.exists()
    outcome = lab.cli("run", "study.yaml", "--keep-going")
    assert outcome.status == 1
    assert {row["circuit"] for row in lab.sql("FROM scores")} == {"heads", "edges"}
    causes = {row["circuit"]: row["cause"] for row in lab.sql("FROM failures")}
    assert "invalid JSON" in causes["broken"]
    assert "no `a9.h9`" in causes["large"]
    assert causes["large"] in outcome.out


def test_a_grid_names_each_model_and_task(lab):
    save_model(lab.folder / "neox", "pythia", tokenizer=gpt2_tokenizer())
    models = [str(lab.model), "neox", {"name": "neox", "prepend_bos": False}]
    tasks = ["prompts.csv", {"path": "prompts.csv", "metric": "kl"}, "subject-verb"]
    assert lab.run(model=models, task=tasks, interventions="patching", n_examples=8) == (18, 0)
    scores = lab.sql("FROM scores WHERE circuit = 'heads'")
    assert {row["model"] for row in scores} == {str(lab.model), "neox", "neox (prepend_bos=false)"}
    assert {row["task"] for row in scores} == {"prompts (logit_diff)", "prompts (kl)", "subject-verb"}
    assert len({row["y_circuit"] for row in scores}) == 9
    lab.write("circuits/serial.json", {"edges": ["a0.h0->m0"]})
    assert "serial.json on neox" in lab.cli("run", "study.yaml").err


def test_studies_share_a_store_and_each_shows_its_latest_run(lab):
    lab.run()
    lab.cli("run", lab.study(circuits="circuits/heads.json").rename("second.yaml"))
    lab.run(circuits="circuits/edges.json")
    shown = lab.sql("SELECT DISTINCT study, circuit FROM scores ORDER BY ALL")
    assert shown == [{"study": "second", "circuit": "heads"}, {"study": "study", "circuit": "edges"}]
    assert [run["computed"] for run in lab.sql("FROM runs")] == [8, 0, 0]


HEADER = "clean,corrupt,correct,incorrect\n"
BAD = [
    ({"intervention": "zero"}, {}, "study.yaml: unknown key 'intervention'. Did you mean 'interventions'"),
    ({"interventions": ["shuffle"]}, {}, "`interventions[0]`"),
    ({"model": "./nowhere"}, {}, "no config.json"),
    ({"model": {"name": "gpt2", "dtype": "int8"}}, {}, "`model.dtype`"),
    ({"model": "other"}, {"other/config.json": {"model_type": "bert"}}, "it has no tokenizer files"),
    ({"task": "missing.csv"}, {}, "missing.csv: there is no such file"),
    ({"task": "ioj"}, {}, "Did you mean 'ioi'"),
    ({"task": {"path": "prompts.csv", "metric": "logit"}}, {}, "unknown metric"),
    ({"task": {"path": "prompts.csv", "metric": "nowhere:f"}}, {}, "no module `nowhere`"),
    ({"store": "gs://bucket/x"}, {}, "cannot be on `gs://`"),
    ({"audit": "completness"}, {}, "Did you mean 'completeness'"),
    ({"circuits": [{"base": "head", "add": "m1"}]}, {}, "`base: head` is no circuit"),
    ({"circuits": ["circuits", {"base": "heads", "remove": "m1"}]}, {}, "`m1` is not in the circuit"),
    ({"circuits": ["circuits", {"base": "heads", "add": "m0"}]}, {}, "`m0` is in the circuit already"),
    ({"held_out": True, "split": {"column": "template"}}, {}, "line 2: `template` is"),
    ({"expect": [{"max_drop": 0.1, "circuit": "ioi*"}]}, {}, "`expect[0]`: this matches no score"),
    ({"expect": [{"sql": "SELECT colour FROM scores"}]}, {}, "the SQL cannot be run"),
    ({"expect": [{"sql": "COPY scores TO 'x.csv'"}]}, {}, "must be one SELECT"),
    ({"expect": [{"max_drop": 0.1, "min_faithfulness": 0.5}]}, {}, "give one of"),
    ({"n_examples": 0}, {}, "`n_examples`"),
    ({"circuits": "none/*.json"}, {}, "matches no circuit file"),
    ({"mean": {"group_by": "colour"}}, {}, "'colour', which is not a column"),
    ({"mean": {"path": "short.csv"}}, {"short.csv": "clean\nHello\n"}, "no prompt of the mean set reaches"),
    ({}, {"circuits/x.json": {"nodes": ["a3.h0"]}}, "layers are 0-2"),
    ({}, {"circuits/x.json": {"edges": ["m2->m1"]}}, "no edge `m2->m1`"),
    ({}, {"circuits/x.txt": "m0@IO"}, "no column `pos_io`"),
    ({}, {"circuits/x.txt": "m0@14"}, "prompts.csv, example 0, line 2: the position `14`"),
    ({}, {"circuits/heads.txt": "m0"}, "two circuits are named 'heads'"),
    ({}, {"prompts.csv": HEADER}, "there are no prompts"),
    ({}, {"prompts.csv": "clean,corrupt,correct\na,b, c\n"}, "no column `incorrect`"),
    ({}, {"prompts.csv": f"{HEADER}a,b, c, d\n{'a ' * 70}a,b, c, d\n"}, "line 3: `clean` has 72 tokens"),
    (
        {"task": {"path": "prompts.csv", "align": False}},
        {"prompts.csv": f"{HEADER}a b,b, c, d\n"},
        "no pair has a clean and a corrupt prompt of equal",
    ),
    ({}, {"study.yaml": "model: [gpt2"}, "invalid YAML"),
]


@pytest.mark.parametrize(("keys", "files", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_input_is_refused_before_any_work(lab, keys, files, message):
    lab.study(**keys)
    for name, content in files.items():
        lab.write(name, content)
    outcome = lab.cli("run", "study.yaml")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not lab.store.exists()


@pytest.mark.parametrize(
    "option",
    [("--device", "tpu"), ("--device", "cuda:63"), ("--store", "prompts.csv"), ("--store", "nosuch://")],
)
def test_a_bad_option_leaves_the_store_as_it_was(lab, option):
    lab.run(interventions="zero")
    before = contents(lab.store)
    outcome = lab.cli("run", lab.study(), *option)
    assert outcome.status == 2
    assert option[1] in outcome.err
    assert contents(lab.store) == before


def test_check_shows_tokens_sizes_and_the_cache(lab):
    first = lab.cli("check", "study.yaml").out
    assert "|<|endoftext|>|When| Sarah| and| Mark|" in first
    assert "' Mark' (2940)" in first
    assert all(size in first for size in ("4 nodes, 6 edges", "2 nodes, 5 edges", "0 of 8 scores"))
    assert not lab.store.exists()
    lab.run(interventions="zero")
    assert "2 of 8 scores" in lab.cli("check", lab.study()).out


def test_init_writes_a_valid_study_and_overwrites_nothing(lab):
    assert lab.cli("init", "new").status == 0
    assert "The study is valid, with 0 warnings." in lab.cli("check", "new/study.yaml").out
    assert lab.cli("init", "new").status == 2
