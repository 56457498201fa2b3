"""Splices, resampling, maps and heads, through studies and Python."""

import re

import pytest

from circuitkit import Graph, InputError, Pipeline, Report
from circuitkit.circuits.shape import Shape
from tests.support.lab import HEADS

SPLICES = ["denoising", "noising"]


def test_a_splice_takes_the_circuit_as_listed_wherever_an_intervention_works(lab, telling):
    lab.write("given/dead-end.json", {"edges": ["m0->a1.h1<v>", "m1->logits"]})
    lab.write("given/heads.json", HEADS)
    lab.write("given/beside.json", HEADS | {"background": ["a2.h3", "m1"]})
    keys = {
        "controls": {"random": 3},
        "knockouts": True,
        "additions": True,
        "audit": "equivalence",
        "curves": True,
    }
    circuits = ["given", {"discover": "eap", "edges": 9}]
    lab.run(circuits=circuits, interventions=[*SPLICES, "patching", "resample"], **keys)
    scores, sizes, bands = lab.scores(), lab.scores("n_edges"), lab.scores("band")
    assert (sizes["dead-end", "patching"], sizes["dead-end", "denoising"]) == (0, 2)
    assert abs(scores["dead-end", "denoising"]) > 1e-3
    assert all(scores["heads", name] == scores["beside", name] for name in SPLICES)
    assert {name for (_, name), band in bands.items() if band is None} == set(SPLICES)
    assert {row["intervention"] for row in lab.sql("FROM pillars")} == {"resample"}
    assert {row["outcome"] for row in lab.sql("FROM audit WHERE intervention = 'noising'")} == {
        "not applicable"
    }
    for row in lab.sql("FROM controls WHERE intervention = 'noising'"):
        assert row["empty_score"] == pytest.approx(1, abs=1e-4)
        assert row["p_value"] == (1 + sum(x <= row["faithfulness"] for x in row["random_scores"])) / 4
    knockouts = lab.sql("FROM knockouts WHERE circuit = 'dead-end' AND intervention = 'denoising'")
    assert {row["node"] for row in knockouts} == {"m0", "a1.h1", "m1", "complement"}
    assert "not used" not in str(lab.record["warnings"])

    pipe = Pipeline(lab.model, "prompts.csv", "given/dead-end.json", output_dir="python", quiet=True)
    assert pipe.score(intervention="noising").faithfulness == pytest.approx(
        scores["dead-end", "noising"], abs=1e-4
    )
    report = pipe.evaluate("patching", intervention="denoising", paths="logits")
    assert report.scores["denoising"]["faithfulness"] == pytest.approx(
        scores["dead-end", "denoising"], abs=1e-4
    )


def test_the_report_explains_a_circuit_that_fails_alone_and_restores_much(lab, telling):
    lab.write("late.json", {"edges": [f"{node}->logits" for node in Shape(3, 4).names(nodes=True)]})
    lab.run(circuits="late.json", interventions=["patching", "denoising"])
    assert lab.scores()["late", "patching"] == pytest.approx(0, abs=1e-4)
    report = Report(lab.store)
    assert all("it is not a whole circuit" in text for text in (repr(report), report.markdown()))


def test_an_example_with_no_donor_is_refused_by_its_row(lab, telling):
    lab.write("prompts.csv", [*telling, telling[0] | {"clean": "So " + telling[0]["clean"]}])
    with pytest.raises(InputError, match=r"line 26: resample has no donor"):
        lab.plan(interventions="resample")


def test_maps_need_no_circuit_and_are_cached(lab, telling):
    keys = {"circuits": [], "maps": ["stream", "heads", "mlps"], "paths": ["1.2", "logits"], "n_examples": 6}
    lab.run(**keys)
    rows = lab.sql("FROM maps")
    positions = ["S1", "end", *map(str, range(1, 8))]
    assert [*dict.fromkeys(row["position"] for row in rows)] == [*positions, None]
    assert len(rows) == 2 * (18 * len(positions) + 3 * 6 + 16)
    cells = {(r["intervention"], r["edge"] or r["node"], r["position"]): r["faithfulness"] for r in rows}
    assert cells["denoising", "r2", "end"] == pytest.approx(1, abs=1e-4)
    assert cells["noising", "r2", "7"] == pytest.approx(0, abs=1e-4)
    assert (rows[0]["token"], rows[0]["one_token"]) == (" " + telling[0]["clean"].split()[1], False)
    assert re.search("Under noising, .* edges into a1.h2<k>", repr(Report(lab.store)))
    lab.run(**keys)
    assert (lab.record["derived_computed"], lab.record["device"]) == (0, "none")

    lab.write("one/node.json", {"nodes": ["a1.h2@S1"]})
    lab.write("one/edge.json", {"edges": ["m0->a1.h2<k>"]})
    lab.run(fresh=True, circuits="one", interventions="noising", n_examples=6)
    expected = {"node": cells["noising", "a1.h2", "S1"], "edge": cells["noising", "m0->a1.h2<k>", None]}
    assert {name: x for (name, _), x in lab.scores().items()} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"maps": "head"}, "Did you mean 'heads'"),
        ({"paths": "a9.h9<q>"}, "the model has no `a9.h9`"),
        ({"paths": "m0->m1"}, "is not a reader"),
        ({"paths": "input"}, "is not a reader"),
        ({"attention": True, "circuits": []}, "the study has no `circuits`"),
    ],
)
def test_a_bad_map_is_refused(lab, keys, message):
    with pytest.raises(InputError, match=message):
        lab.plan(**keys)


def test_attention_is_cached_and_needs_no_answers(lab, telling):
    keys = {"circuits": "circuits/heads.json", "interventions": "patching", "attention": True}
    lab.run(**keys)
    totals = lab.sql("SELECT sum(weight) AS x FROM attention WHERE query = 'end' AND key < 'A' GROUP BY node")
    assert len(totals) == 4 and all(0 < row["x"] < 1 for row in totals)  # BOS has the rest
    assert {row["node"] for row in lab.sql("FROM direct_effects")} == Graph(**HEADS).node_names
    lab.run(**keys)
    assert lab.record["device"] == "none"
    lab.run(**keys, task={"path": "prompts.csv", "metric": "kl"})
    assert (lab.sql("FROM direct_effects"), len(lab.sql("FROM attention"))) == ([], 4 * 10 * 10)
    assert "`direct_effects` stays empty" in str(lab.record["warnings"])


def test_a_map_covers_the_tokens_that_can_differ_and_says_its_cost(lab):
    names = [("Tom", "Ben"), ("Amy", "Eve"), ("Ben", "Amy")]
    rows = [
        {"clean": f"When Tom met {a} Amy met", "corrupt": f"When Tom met {b} Amy met"}
        | {"correct": f" {a}", "incorrect": f" {b}"}
        for a, b in names
    ]
    lab.write("prompts.csv", rows)
    keys = {"circuits": [], "maps": "stream", "n_examples": None}

    def cells(**more):
        lab.run(**keys | more)
        found = lab.sql("FROM maps WHERE intervention = 'noising'")
        return {(x["position"], x["node"]): x["change"] for x in found if x["position"].isdecimal()}

    lab.plan(**keys)
    assert "The maps have 30 cells to compute" in " ".join(lab.cli("check", "study.yaml").out.split())
    usual, every = cells(), cells(map_tokens="All")
    assert "cells to compute" not in lab.cli("check", "study.yaml").out
    assert {position for position, _ in usual} == {"3", "4", "5"}
    assert len(every) == 18
    assert every == pytest.approx(dict.fromkeys(every, 0) | usual, abs=1e-5)
    assert max(map(abs, usual.values())) > 1e-3
    assert {position for position, _ in cells(map_tokens="end-1..end")} == {"4", "5"}
    assert not cells(map_tokens="none")
    for more, message in [
        ({"map_tokens": "2..9"}, "outside the prompt"),
        ({"maps": [], "paths": "logits"}, "is for `maps`"),
    ]:
        with pytest.raises(InputError, match=message):
            lab.plan(**keys | {"map_tokens": "all"} | more)
