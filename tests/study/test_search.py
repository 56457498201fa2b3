"""ACDC and shrink, and the sweeps that run as trials."""

import random

import pytest

from circuitkit import Graph, InputError, Report
from circuitkit.backends.fast import trials
from circuitkit.circuits.circuit import full, of_edges
from circuitkit.discovery import METHODS, search
from circuitkit.engine.session import Session
from circuitkit.engine.warm import BatchCache
from circuitkit.metrics import functions
from circuitkit.steps import circuits as cutting
from circuitkit.steps import search as step
from tests.support.circuits import random_graph
from tests.support.models import random_examples, tiny

KL = {"task": {"path": "prompts.csv", "metric": "kl"}, "interventions": "patching"}


def plain_acdc(session, examples, threshold):
    """One edge at a time, each circuit run from nothing."""
    shape, kept, costs = session.model.shape, set(session.model.shape.all_edges()), {}

    def kl(edges):
        return session.score(examples, [of_edges(shape, edges)]).mean()

    now = kl(kept)
    for edge in reversed(list(shape.all_edges())):
        costs[shape.edge_name(*edge)] = (after := kl(kept - {edge})) - now
        if after - now < threshold:
            kept, now = kept - {edge}, after
    return of_edges(shape, kept), costs


@pytest.mark.parametrize("name", ["gpt2", "pythia", "gemma2"])
def test_acdc_is_the_plain_algorithm(name):
    session, examples, warm = Session(tiny(name)[1], functions.kl), random_examples(3), BatchCache(10**8)
    threshold = session.baselines(examples)[1].mean() / 200
    expected, costs = plain_acdc(session, examples, threshold)
    progress = search.SearchState.starting(full(session.model.shape))
    for _ in search.rounds(
        progress,
        METHODS["acdc"].schedule,
        search.Goal(threshold, 0, 0, 0),
        lambda parent, circuits: -session.score(examples, circuits, parent=parent, warm=warm).mean(1),
    ):
        pass
    assert progress.circuit.key == expected.key
    assert 5 < expected.n_edges < session.model.shape.n_edges / 2
    assert progress.costs == pytest.approx({edge: costs[edge] for edge in progress.costs}, abs=1e-9)


def test_acdc_from_the_command_and_in_a_study(lab, telling):
    flags = ("--method", "acdc", "--threshold", 0.01, "--n-examples", 12, "--out", "found.json")
    outcome = lab.cli("discover", lab.study(**KL), *flags)
    found = Graph.from_json("found.json")
    assert f"The circuit has {len(found.edges)} edges" in outcome.out
    assert min(found.scores[edge] for edge in found.edges) >= 0.01
    lab.run(
        **KL, circuits=[{"discover": "acdc", "threshold": [0.01, 0.002], "n_examples": 12}], audit="stability"
    )
    assert Graph.from_store(lab.store, "acdc-threshold-0.01").edges == found.edges
    strict, loose = lab.sql("FROM scores")
    assert (strict["n_examples"], len(list((lab.store / "graphs").iterdir()))) == (12, 2)
    assert strict["n_edges"] < loose["n_edges"]
    assert {row["score"] for row in lab.sql("FROM audit")} == {None}


def test_a_searched_circuit_has_curves_edits_and_a_page(lab, telling, caplog):
    entries = [
        {"discover": "acdc", "threshold": 0.01, "name": "a"},
        {"base": "a-threshold-0.01", "remove": ["m0"]},
    ]
    lab.run(**KL, circuits=entries, curves=True)
    assert lab.sql("FROM edits")[0]["difference"] is not None
    assert len(lab.sql("FROM curves")) > 2
    assert "Do not compare its areas" in caplog.text
    assert all(row["score"] >= 0.01 for row in lab.sql("FROM edges WHERE circuit = 'a-threshold-0.01'"))
    assert "found by acdc" in Report(lab.store)._repr_html_()


def test_shrink_keeps_the_target_and_no_edge_that_could_go(lab, telling):
    entries = [
        {"discover": "eap-ig", "edges": 200, "held_out": False},
        {"discover": "shrink", "start": "eap-ig-200", "target": 0.8, "held_out": False},
        {
            "discover": "shrink",
            "start": "shrink-target-0.8",
            "target": 0.5,
            "held_out": False,
            "name": "again",
        },
        {"discover": "eap-ig", "target": 0.8, "held_out": False},
    ]
    lab.run(**KL, circuits=entries, audit="minimality")
    large, small, smaller, top = (Graph.from_store(lab.store, name).edges for name, _ in lab.scores())
    assert smaller < small < large
    assert len(small) < len(top)
    scores = lab.scores()
    assert 0.8 <= scores["shrink-target-0.8", "patching"] < 0.85
    assert scores["again-target-0.5", "patching"] >= 0.5
    less = lab.sql("FROM variants WHERE circuit = 'shrink-target-0.8' AND role = 'minimality'")
    assert len(less) == len(small)
    assert max(row["faithfulness"] for row in less) < 0.8


def test_shrink_refuses_what_it_cannot_do(lab, telling):
    with pytest.raises(InputError, match="under the target"):
        lab.run(**KL, circuits=[{"discover": "shrink", "start": "circuits/edges.json", "target": 0.9}])
    first, second = (
        {"discover": "eap-ig", "edges": 9},
        {"discover": "shrink", "start": "eap-ig-9", "target": 1},
    )
    with pytest.raises(InputError, match="would be scored on"):
        lab.plan(circuits=[first, second | {"n_examples": 4}])
    with pytest.raises(InputError, match="no earlier entry"):
        lab.plan(circuits=[second, first])


def test_a_changed_start_is_shrunk_again(lab, telling):
    found = []
    for removed in ([], ["a2.h0", "a1.h1"]):
        Graph(removed=removed).to_json("start.json")
        lab.run(
            **KL,
            circuits=[{"discover": "shrink", "start": "start.json", "target": 0.3, "name": "s"}],
            split={"shuffle": False},
        )
        found.append(Graph.from_store(lab.store, "s-target-0.3"))
    assert found[0].edges != found[1].edges
    assert not found[1].node_names & {"a2.h0", "a1.h1"}


@pytest.mark.parametrize(
    "entry",
    [{"discover": "acdc", "threshold": 0.002}, {"discover": "shrink", "start": "all.json", "target": 0.8}],
)
def test_a_search_that_is_stopped_resumes_to_the_same_file(lab, telling, entry, monkeypatch):
    lab.write("all.json", {"removed": []})
    monkeypatch.setattr(step, "SAVE_EVERY", 0)
    monkeypatch.setattr(search, "ROUND_TRIALS", 16)
    started, stop_at, one_round = [], [], search._round

    def noting(*arguments):
        if len(started) in stop_at:
            stop_at.clear()
            raise KeyboardInterrupt
        started.append(1)
        one_round(*arguments)

    monkeypatch.setattr(search, "_round", noting)
    lab.run(**KL, circuits=[entry], store="whole")
    n_rounds = len(started)
    assert n_rounds > 2
    stop_at.append(n_rounds + 2)
    with pytest.raises(KeyboardInterrupt):
        lab.run(**KL, circuits=[entry])
    lab.run(**KL, circuits=[entry])
    assert len(started) == 2 * n_rounds
    [resumed], [whole] = ((folder / "graphs").iterdir() for folder in (lab.store, lab.folder / "whole"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_a_search_with_little_memory_says_so_and_finds_the_same(lab, telling, caplog):
    found = []
    for store, memory_mb in (("results", 1), ("roomy", 100)):
        entry = {"discover": "acdc", "threshold": 0.02, "n_examples": 3}
        caplog.clear()
        lab.run(**KL, circuits=[entry], memory_mb=memory_mb, store=store)
        assert ("do not all fit" in caplog.text) == (memory_mb == 1)
        found.append(Graph.from_store(store, "acdc-threshold-0.02").edges)
    assert found[0] == found[1] != set()


def test_knockouts_and_minimality_run_as_trials_and_give_the_same(lab, telling, monkeypatch):
    shape = lab.plan().models[0].card.shape
    random_graph(shape, "edges", random.Random(0), 0.8).to_json("large.json")
    counts, run = [], trials.TrialBatch.last_streams
    monkeypatch.setattr(
        trials.TrialBatch, "last_streams", lambda *given: counts.append(len(given[1])) or run(*given)
    )
    study, values = {"circuits": ["large.json", "circuits"], "knockouts": True, "audit": "minimality"}, []
    for fewest in (cutting.FEWEST_TRIALS, 10**6):
        monkeypatch.setattr(cutting, "FEWEST_TRIALS", fewest)
        counts.clear()
        lab.run(fresh=True, **study)
        assert sum(counts) > 4 * 32 if fewest < 10**6 else counts == []
        values.append([row["y_circuit"] for row in lab.sql("FROM variants")])
    assert values[0] == pytest.approx(values[1], abs=1e-4)
