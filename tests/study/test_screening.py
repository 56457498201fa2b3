"""Screening: the rule on made-up values, and whole studies beside their unscreened twins."""

import random
import re

import numpy
import pytest

from circuitkit import InputError
from circuitkit.audit import sequential
from circuitkit.audit.values import Values

NODES = [f"a{layer}.h{head}" for layer in range(3) for head in range(4)] + ["m0", "m1", "m2"]
N_EXAMPLES = 512


def made_up(rng, kind, faithfulness):
    """Return the gaps, and what a circuit keeps of them, for a population with that F."""
    gaps = rng.gamma(6, 0.5, N_EXAMPLES)
    if kind == "rare failures":
        return gaps, gaps * (rng.random(N_EXAMPLES) < faithfulness)
    if kind == "normal":
        return gaps, faithfulness * gaps + rng.normal(0, 1, N_EXAMPLES)
    sign = 1 if kind == "long tail up" else -1
    return gaps, faithfulness * gaps + sign * (
        rng.lognormal(-1, 1.3, N_EXAMPLES) - numpy.exp(-1 + 1.3**2 / 2)
    )


@pytest.mark.parametrize("kind", ["normal", "rare failures", "long tail up", "long tail down"])
def test_circuits_near_the_threshold_seldom_land_on_the_wrong_side(kind):
    rng, sizes, n_wrong, n_decided = numpy.random.default_rng(0), sequential.sizes_of_looks(N_EXAMPLES), 0, 0
    for truth in rng.uniform(0.7, 0.9, 400):
        gaps, kept = made_up(rng, kind, truth)
        for n in sizes:
            values = Values.of(range(n), gaps[:n], numpy.zeros(n), kept[:n])
            if (
                side := sequential.sides([sequential.interval_at_look(values, len(sizes))], 0.8)[0]
            ) != "undecided":
                n_decided, n_wrong = n_decided + 1, n_wrong + ((side == "above") != (truth > 0.8))
                break
    assert n_decided > 80
    assert n_wrong <= 4


def test_the_sizes_of_the_looks():
    assert [*map(sequential.sizes_of_looks, (5, 23, 24, 70, 512))] == [
        [5],
        [23],
        [16, 24],
        [16, 32, 70],
        [16, 32, 64, 128, 256, 512],
    ]


def test_a_circuit_that_overshoots_is_no_nearer_to_1():
    ends = [(0.95, 1.05), (1.2, 1.4), (0.5, 0.7), (0.6, 0.96), (-numpy.inf, numpy.inf)]
    outcomes = sequential.among_best([sequential.Interval(*pair) for pair in ends], 1)
    assert outcomes == ["undecided", "out", "out", "undecided", "undecided"]


@pytest.fixture
def study(lab, telling_rows):
    rng = random.Random(0)
    lab.write("prompts.csv", telling_rows)
    for size in range(1, 16):
        lab.write(f"many/{size}.json", {"nodes": rng.sample(NODES, (size + 15) // 2)})
    return {"circuits": ["many"], "interventions": ["patching"]}


def by_example(lab):
    return {(x["circuit"], x["intervention"], x["example"]): x["y_circuit"] for x in lab.sql("FROM examples")}


def test_a_full_run_then_computes_only_the_rest(lab, study):
    lab.run(**study, screen={"above": 0.6}, controls={"random": 0})
    screened, values, n_first = lab.sql("FROM scores"), by_example(lab), lab.record["values_computed"]
    assert {"above", "below"} <= {row["screened"] for row in screened}
    assert len({row["n_examples"] for row in screened}) > 2
    assert {row["circuit"] for row in lab.sql("FROM controls")} == {
        x["circuit"] for x in screened if x["n_examples"] == 128
    }
    assert not lab.sql("FROM failures")
    assert "are over 16 examples (among numbers" in lab.cli("report").out
    assert re.search(
        r"Screening stopped \d+ of the 15 circuits early", lab.cli("report", "--html", "a.html").out
    )
    assert lab.run(**study, screen={"above": 0.6}, controls={"random": 0}) == (0, 15)
    assert (lab.sql("FROM scores"), lab.record["values_computed"]) == (screened, 0)

    lab.run(**study, screen={"above": 0.6}, store="other")
    assert (lab.record["values_computed"], lab.record["values_cached"]) == (len(values), 0)
    assert len(values) <= n_first < 15 * 128 / 2
    lab.run(**study, store="other")
    assert lab.record["values_computed"] == 15 * 128 - len(values)

    lab.run(fresh=True, **study)
    full, every = lab.scores(), by_example(lab)
    assert values == pytest.approx({key: every[key] for key in values}, abs=1e-4)
    assert set(lab.scores("screened").values()) == {None}
    for row in screened:
        assert row["ci_low"] <= full[row["circuit"], "patching"] + 1e-6 <= row["ci_high"] + 2e-6
        assert row["screened"] != "undecided" or row["n_examples"] == 128
        assert row["screened"] != "above" or row["ci_low"] > 0.6
        assert row["screened"] != "below" or row["ci_high"] < 0.6


def test_the_best_get_every_example_under_every_intervention(lab, study):
    study |= {"interventions": ["patching", "mean", "noising"]}
    lab.run(**study, screen={"best": 2})
    screened, values = (
        {(row["circuit"], row["intervention"]): row for row in lab.sql("FROM scores")},
        by_example(lab),
    )
    assert any(row["screened"] == "out" and row["n_examples"] < 128 for row in screened.values())
    assert len({(circuit, row["n_examples"]) for (circuit, _), row in screened.items()}) == 15
    assert {row["screened"] for (_, name), row in screened.items() if name == "noising"} == {None}
    [warning] = [text for text in lab.record["warnings"] if "keeps nothing" in text]
    assert len(re.findall("[0-9] under mean", warning)) == 1
    outcome = lab.cli("bundle", "study.yaml", "--out", "b.zip")
    assert outcome.status == 0, outcome.err
    outcome = lab.cli("verify", "b.zip")
    assert outcome.status == 0, outcome.err + outcome.out

    lab.run(fresh=True, **study)
    full, every = lab.scores(), by_example(lab)
    assert values == pytest.approx({key: every[key] for key in values}, abs=1e-4)
    for name in ("patching", "mean"):
        for key in sorted((key for key in full if key[1] == name), key=lambda key: abs(1 - full[key]))[:2]:
            assert (screened[key]["screened"], screened[key]["n_examples"]) == ("undecided", 128)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"screen": {"above": 0.8, "best": 3}}, "either `above` or `best`"),
        ({"screen": {"above": "nan"}}, "above"),
        ({"screen": {"best": 3}, "interventions": ["noising"]}, "patching or an ablation"),
        ({"screen": {"best": 3}, "circuits": []}, "has no `circuits`"),
        ({"screen": {"best": 3}, "task": "alone.txt"}, "`screen`"),
        ({"screen": {"best": 3}, "task": {"path": "prompts.csv", "generate": True}}, "Remove `screen`"),
    ],
)
def test_what_cannot_be_screened(lab, keys, message):
    lab.write("alone.txt", "When Tom met Amy\nWhen Ben met Eve\n")
    with pytest.raises(InputError, match=message):
        lab.plan(**keys)
