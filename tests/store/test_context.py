"""Controls, knockouts, comparisons and curves, each against the same circuits scored by name."""

import random

import numpy
import pytest

from circuitkit import Graph
from circuitkit.circuits.shape import Shape
from tests.support.circuits import all_edges
from tests.support.lab import EDGES, HEADS, PROMPTS, read_csv
from tests.support.statistics import picked, ratio_with_interval

SHAPE = Shape(3, 4)
KL = {"path": "prompts.csv", "metric": "kl"}  # on a random model, only its baselines are reliably apart
INTERVAL = ("ci_low", "ci_high")


def columns(lab, circuit, where="true"):
    rows = lab.sql(f"FROM examples WHERE circuit = ? AND {where}", circuit)
    return numpy.array([picked(row, "y_clean", "y_corrupt", "y_circuit") for row in rows]).T


def paired(lab, first, second):
    (clean, corrupt, a), (*_, b) = columns(lab, first), columns(lab, second)
    return pytest.approx(ratio_with_interval(a - b, clean - corrupt), rel=1e-4, abs=1e-6)


def test_controls(lab):
    assert lab.run(task=KL, controls={"random": 9}, interventions="patching") == (2, 0)
    scores, controls = lab.sql("FROM scores"), lab.sql("FROM controls")
    for score, row in zip(scores, controls, strict=True):
        drawn = lab.sql("FROM variants WHERE circuit = ? AND variant LIKE 'random%'", score["circuit"])
        size, values = f"n_{score['kind']}", [variant["faithfulness"] for variant in drawn]
        assert [variant[size] for variant in drawn] == [score[size]] * 9
        assert row["faithfulness"] == score["faithfulness"]
        assert picked(row, "empty_score", "full_score") == pytest.approx((0, 1), abs=1e-4)
        assert row["random_mean"] == pytest.approx(numpy.mean(values))
        assert row["p_value"] == (1 + sum(value >= score["faithfulness"] for value in values)) / 10
    lab.run()
    assert lab.sql("FROM controls") == controls
    lab.run(task=KL, controls={"random": 9}, interventions="patching", seed=1)
    assert lab.sql("FROM controls") != controls


def test_knockouts_and_comparisons(lab):
    nodes, inner = HEADS["nodes"], SHAPE.node_names[1:-1]
    for node in nodes:
        lab.write(f"circuits/{node.partition('@')[0]}.json", {"nodes": [n for n in nodes if n != node]})
    lab.write("circuits/plain.json", {"nodes": inner[:9]})
    lab.write("circuits/rest.json", {"nodes": inner[9:]})
    lab.write("circuits/others.json", {"edges": sorted(set(all_edges(SHAPE)) - set(EDGES["edges"][:-1]))})
    lab.run(task=KL, knockouts=True, interventions="mean")
    rows = {
        picked(row, "circuit", "node"): picked(row, "change", *INTERVAL) for row in lab.sql("FROM knockouts")
    }
    for node in (name.partition("@")[0] for name in nodes):
        assert rows["heads", node] == paired(lab, node, "heads")
    assert rows["plain", "complement"] == paired(lab, "rest", "plain")
    assert rows["edges", "complement"] == paired(lab, "others", "edges")
    [row] = lab.sql("FROM compare('heads', 'edges')")
    assert picked(row, "difference", *INTERVAL) == paired(lab, "heads", "edges")
    assert row["difference"] == pytest.approx(row["faithfulness_a"] - row["faithfulness_b"])


def test_scores_by_a_column(lab):
    lab.run(task=KL, interventions="patching", circuits="circuits/heads.json")
    templates, rows = [row["template"] for row in read_csv(PROMPTS)], lab.sql("FROM scores_by('Template')")
    assert [row["value"] for row in rows] == sorted(set(templates))
    for row in rows:
        numbers = [number for number, template in enumerate(templates) if template == row["value"]]
        clean, corrupt, circuit = columns(lab, "heads", f"example IN {numbers}")
        expected = ratio_with_interval(circuit - corrupt, clean - corrupt)
        assert picked(row, "faithfulness", *INTERVAL) == pytest.approx(expected, rel=1e-4)
    assert "no task has a column colour" in lab.cli("sql", "FROM scores_by('colour')").err


def test_curves_and_areas(lab):
    rng, shares = random.Random(0), [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    scores = {edge: rng.gauss(edge.endswith("logits"), 1) for edge in all_edges(SHAPE)}
    Graph(edges=[], scores=scores).to_json("circuits/scored.json")
    for ranking, key in {"signed": scores.get, "absolute": lambda edge: abs(scores[edge])}.items():
        for share in shares:
            best = sorted(scores, key=key, reverse=True)[: int(share * len(scores))]
            lab.write(f"circuits/{ranking}-{share}.json", {"edges": best})
    lab.run(curves=True, interventions=["patching", "zero"])
    areas = lab.sql("FROM areas")
    assert len(areas) == 2
    for area in areas:
        found = {
            row["circuit"]: row for row in lab.sql("FROM scores WHERE intervention = ?", area["intervention"])
        }
        empty, clean = picked(found["scored"], "y_circuit", "y_clean")
        signed, absolute = (
            (numpy.array([found[f"{ranking}-{share}"]["y_circuit"] for share in shares]) - empty)
            / (clean - empty)
            for ranking in ("signed", "absolute")
        )
        points = lab.sql("FROM curves WHERE intervention = ?", area["intervention"])
        assert [point["normalized"] for point in points] == pytest.approx([*signed, *absolute])
        assert area["cpr"] == pytest.approx(numpy.trapezoid(signed, shares))
        assert area["cmd"] == pytest.approx(numpy.trapezoid(abs(1 - absolute), shares))
