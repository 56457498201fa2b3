"""A circuit that is taken out of a store, or written in another format, scores as it did."""

import json
import random
from dataclasses import replace
from itertools import permutations

import pytest

from circuitkit import Graph, InputError
from circuitkit.circuits.shape import Shape
from tests.support.circuits import random_graph

SHAPE = Shape(3, 4)


def random_circuits(seed):
    """With dead ends, backgrounds, positions and `input`: which a splice and an ablation read differently."""
    rng = random.Random(seed)
    for number in range(12):
        graph = random_graph(SHAPE, ["edges", "nodes", "placed edges", "positions"][number % 4], rng, 0.2)
        names = [name.replace("@s", "@S1").replace("..s", "..S1") for name in graph.edges or graph.nodes]
        if graph.nodes is not None and rng.random() < 0.5:
            names.append("input")
        background = rng.choice([[], ["m*"], ["a1.h1", "m0"], *[["m0->logits"]] * (graph.nodes is None)])
        yield f"c{number}", replace(Graph.listing(names), background=background)


@pytest.mark.parametrize("stored", [["patching", "noising"], ["zero"], ["denoising"]])
def test_an_exported_circuit_scores_the_same_under_every_intervention(lab, stored):
    circuits, every = dict(random_circuits(str(stored))), ["patching", "mean", "noising", "denoising"]
    for name, graph in circuits.items():
        graph.to_json(f"given/{name}.json")
    lab.run(circuits="given", interventions=stored, n_examples=4)
    for name in circuits:
        (graph := Graph.from_store(lab.store, name)).to_json(f"ours/{name}.json")
        if "@" not in "".join(graph.edges or graph.nodes):
            graph.to_json(f"theirs/{name}.json", format="eap-ig")
    assert lab.cli("export", "c0", "--store", "results", "--out", "ours/c0.json").status == 0
    lab.run(circuits="given", interventions=every, n_examples=4)
    expected = lab.scores("y_circuit")
    for folder in ("ours", "theirs"):
        assert lab.run(circuits=folder, interventions=every, n_examples=4)[0] == 0
        assert lab.scores("y_circuit").items() <= expected.items()


def test_an_eap_ig_file_whose_marks_were_changed_is_refused(lab):
    Graph(edges=["input->m0", "m0->logits", "m1->m2"]).to_json(
        "c.json", format="eap-ig", model=str(lab.model)
    )
    data = json.loads((lab.folder / "c.json").read_text())
    data["edges"]["input->logits"]["in_graph"] = True
    with pytest.raises(InputError, match="Remove `listed`"):
        Graph.from_file(lab.write("c.json", data))


def test_a_run_that_kept_only_the_pruned_circuit_is_refused(lab, monkeypatch):
    monkeypatch.setattr("circuitkit.study.manifest._listing", lambda result: None)
    lab.run(interventions=["patching", "noising"])
    with pytest.raises(InputError, match="another F under noising"):
        Graph.from_store(lab.store, "edges")
    assert Graph.from_store(lab.store, "heads").nodes


def test_shared_edges_are_counted_as_if_they_were_spelled_out(lab):
    for name, graph in random_circuits(0):
        graph.to_json(f"given/{name}.json")
    lab.run(circuits="given", interventions="zero", n_examples=2)
    names = "SELECT circuit, list(DISTINCT split_part(edge, '@', 1)) AS edges FROM edges GROUP BY ALL"
    edges = {row["circuit"]: set(row["edges"]) for row in lab.sql(names)}
    found = {(row["circuit_a"], row["circuit_b"]): row["edge_iou"] for row in lab.sql("FROM overlap")}
    for a, b in permutations(edges, 2):
        assert found[a, b] == pytest.approx(len(edges[a] & edges[b]) / len(edges[a] | edges[b]))
