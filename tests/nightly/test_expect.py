"""`expect`: alerts, the exit status, and the event that Prefect's automations act on."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from circuitkit import InputError
from circuitkit.flows.server import Server
from circuitkit.flows.server_start import started_server
from tests.docs.test_docs import blocks
from tests.processes.conftest import Command, eventually
from tests.support.lab import HEADS, query

FULL = {"nodes": [f"{layer}.{head}" for layer in range(3) for head in range(4)] + ["m0", "m1", "m2"]}


def alerts(lab, **keys):
    lab.run(**{"interventions": ["patching", "zero"]} | keys)
    found = lab.sql("FROM alerts WHERE run_id = ?", lab.record["run_id"])
    return [(row["expectation"], row["circuit"], row["intervention"], row["value"]) for row in found]


def test_a_floor_with_filters_on_cached_runs_too(lab, telling):
    lab.write("circuits/full.json", FULL)
    floor = [{"min_faithfulness": 0.99, "intervention": "patching", "circuit": "[fh]*"}]
    assert alerts(lab, expect=floor) == [
        ("min_faithfulness 0.99", "heads", "patching", lab.scores()["heads", "patching"])
    ]
    cached = lab.cli("run", "study.yaml")
    assert (cached.status, "0 computed" in cached.out) == (3, True)
    assert "Expectation not met: min_faithfulness 0.99" in cached.out
    assert lab.cli("run", lab.study(expect=[{"min_faithfulness": 0.99, "circuit": "full"}])).status == 0


def test_a_drop_since_the_previous_run(lab, telling):
    drop = {"expect": [{"max_drop": 0.05, "intervention": "patching"}]}
    lab.write("circuits/heads.json", FULL)
    assert alerts(lab, **drop) == []
    lab.write("circuits/heads.json", HEADS)
    assert alerts(lab, **drop) == [
        ("max_drop 0.05", "heads", "patching", pytest.approx(1 - lab.scores()["heads", "patching"], abs=1e-4))
    ]
    assert alerts(lab, **drop) == []
    (lab.folder / "circuits/edges.json").unlink()
    assert alerts(lab, **drop) == [("max_drop 0.05", "edges", "patching", None)]


DROP = {"interventions": "patching", "circuits": "circuits/heads.json", "expect": [{"max_drop": 0.05}]}


@pytest.mark.parametrize("night", [{"degenerate_below": 100}, {"circuits": "circuits/edges.json"}])
def test_a_drop_across_nights_with_no_score(lab, telling, night):
    lab.write("circuits/heads.json", FULL)
    assert alerts(lab, **DROP) == []
    assert alerts(lab, **DROP | night) == [("max_drop 0.05", "heads", "patching", None)]
    for _ in range(2):
        lab.run()
    lab.write("circuits/heads.json", HEADS)
    fall = alerts(lab, **DROP)[0]
    assert fall[1:] == ("heads", "patching", pytest.approx(1 - lab.scores()["heads", "patching"], abs=1e-4))


@pytest.mark.parametrize("kind", ["results", "manifests", "runs"])
def test_a_drop_from_a_score_that_is_lost(lab, telling, kind):
    lab.write("circuits/heads.json", FULL)
    alerts(lab, **DROP)
    [path] = (lab.store / kind).iterdir()
    path.write_bytes(b"")
    lab.write("circuits/heads.json", HEADS)
    assert alerts(lab, **DROP) == [("max_drop 0.05", "heads", "patching", None)]
    assert alerts(lab, **DROP) == []


def test_a_drop_is_from_the_last_score_that_exists(lab, telling):
    for circuit in (FULL, {"nodes": FULL["nodes"][1:]}):
        lab.write("circuits/heads.json", circuit)
        lab.run(**DROP)
    max((lab.store / "results").iterdir()).unlink()
    lab.write("circuits/heads.json", HEADS)
    [(*_, fall)] = alerts(lab, **DROP)
    assert fall == pytest.approx(1 - lab.scores()["heads", "patching"], abs=1e-4)


@pytest.mark.parametrize(
    ("sql", "keys", "needed"),
    [
        ("SELECT * FROM controls WHERE p_value > 0.05", {}, "`controls`"),
        ("SELECT * FROM controls WHERE p_value > 0.05", {"controls": {"random": 0}}, "`controls.random`"),
        ("FROM scores WHERE circuit IN (SELECT circuit FROM Knockout_Examples)", {}, "`knockouts`"),
        ("FROM audit WHERE outcome = 'fail'", {"knockouts": True}, "`audit`"),
        ("FROM areas WHERE cpr < 1", {"curves": True}, "a scored graph"),
        ("FROM pillars WHERE verdict <> 'faithful'", {"interventions": "patching"}, "an ablation"),
        ("FROM compare('heads', 'edges')", {"circuits": "circuits/heads.json"}, "two `circuits`"),
        ("FROM edits WHERE difference < 0", {}, "`base`"),
    ],
)
def test_a_query_over_a_view_that_stays_empty_is_refused(lab, sql, keys, needed):
    with pytest.raises(InputError, match=needed):
        lab.plan(expect=[{"sql": sql}], **keys)


def test_only_a_view_that_is_read_counts(lab):
    sql = "WITH controls AS (SELECT 1 AS knockouts) FROM controls, failures WHERE cause = 'audit'"
    assert alerts(lab, expect=[{"sql": sql}]) == []


def test_a_view_that_is_empty_on_one_night_is_a_breach(lab):
    lab.write("broken.json", "{")
    expect = [{"name": "low", "sql": "FROM scores WHERE faithfulness < 0.5"}]
    assert lab.cli("run", lab.study(circuits="broken.json", expect=expect), "--keep-going").status == 3


def test_each_row_of_a_query_is_a_breach(lab, telling):
    sql = (
        "SELECT circuit, intervention, p_value AS value FROM controls WHERE p_value > 0.05 AND "
        "intervention = 'zero'"
    )
    found = alerts(lab, controls={"random": 2}, expect=[{"name": "beats-random", "sql": sql}])
    assert found == [("beats-random", *row.values()) for row in lab.sql(sql)]
    assert len(found) == 2
    assert alerts(lab, expect=[{"name": "cast", "sql": "SELECT circuit::INT FROM scores"}]) == [
        ("cast", None, None, None)
    ]


@pytest.mark.parametrize("rule", [{"min_faithfulness": -100}, {"max_drop": 100}])
def test_a_score_that_is_not_ok_never_passes(lab, telling, rule):
    swapped = {"path": "prompts.csv", "columns": {"correct": "incorrect_idx", "incorrect": "correct_idx"}}
    for name, keys in {"inverted": {"task": swapped}, "noisy": {"n_examples": 1}}.items():
        lab.run(interventions="zero", expect=[rule], store=name, **keys)
        assert {row["status"] for row in query(name, "FROM scores")} == {name}
        assert [row["value"] for row in query(name, "FROM alerts")] == [None] * 2
    assert [value for *_, value in alerts(lab, degenerate_below=100, expect=[rule])] == [None] * 4
    lab.write("circuits/broken.json", "{")
    assert lab.cli("run", lab.study(interventions="zero", expect=[rule]), "--keep-going").status == 3
    assert [row["circuit"] for row in lab.sql("FROM alerts")[4:]] == ["broken"]


def test_credentials_and_the_documented_automation(lab, monkeypatch):
    received = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    def command(*arguments, program="circuitkit", password="lab:secret", profiles=None):
        env = {"PREFECT_API_URL": None if profiles else server.url, "PREFECT_PROFILES_PATH": profiles}
        env |= {"PREFECT_API_AUTH_STRING": password, "no_proxy": "127.0.0.1"}
        started = Command(program, arguments, env | {"CHAT_WEBHOOK": f"http://127.0.0.1:{chat.server_port}/"})
        return started.wait(), started.err

    lab.run(interventions="zero", expect=[{"name": "too-low", "min_faithfulness": 1000}])
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "lab:secret")
    monkeypatch.setenv("PREFECT_HOME", f"{os.environ['PREFECT_HOME']}-own")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Chat) as chat, started_server(lasting=True) as started:
        threading.Thread(target=chat.serve_forever, daemon=True).start()
        (server := Server(*started)).wait()
        status, said = command("run", "study.yaml", "--fresh", password="lab:wrong")
        assert (status, "refuses these credentials" in said, "loading" in said) == (2, True, False)
        assert command("-c", blocks("docs/reference/expectations.md", "python")[0], program="python")[0] == 0
        assert command("run", "study.yaml")[0] == 3
        assert eventually(lambda: received, 60)[0]["text"].startswith("study: too-low is not met by 2 scores")
        lab.write("profiles.toml", f'active = "lab"\n[profiles.lab]\nPREFECT_API_URL = "{server.url}"\n')
        assert command("run", "study.yaml", profiles="profiles.toml")[0] == 3
        assert eventually(lambda: received[1:], 60)[0]["text"].startswith("study: too-low")
        chat.shutdown()
