"""The audit's statistics on made-up values: their levels, their power, and their plain definitions."""

import random
from dataclasses import asdict

import numpy
import pytest
from scipy import stats

from circuitkit import Graph
from circuitkit.analyses.analysis import Variant
from circuitkit.audit import AUDIT, contest, hsic, intervals
from circuitkit.audit.outcomes import FAILED, PASSED
from circuitkit.audit.subject import Audited, Folds, OtherTask
from circuitkit.audit.values import Values
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.shape import Shape
from circuitkit.statistics import arrays

SHAPE = Shape(4, 8)
GRAPH = Graph(nodes=["a0.h0", "m1"])


def findings(test, clean, corrupt, values_of, graph=GRAPH, metric="logit_diff", **given):
    """By detail, each as its row of `audit`. `values_of` is given each variant."""
    n, claim = len(clean), claim_of(graph.fit(SHAPE, 0))
    subject = Audited(claim, graph, 0, 0, n, metric, 1e-6, norms=[1.0] * 36, **given)

    def score(variants):
        whole = [Values.of(range(n), clean, corrupt, values_of(variant)) for variant in variants]
        return [x.on(range(v.n_examples or n)) for x, v in zip(whole, variants, strict=True)]

    return {finding.detail: asdict(finding.row) for finding in AUDIT[test].findings(subject, score)}


def baselines(n, seed=0):
    rng = numpy.random.default_rng(seed)
    return rng, rng.gamma(4, 0.75, n), rng.normal(0, 0.3, n)


@pytest.mark.parametrize("most", [36, 40, 100, 300])
def test_drawing_in_rounds_keeps_the_level(most):
    """Exactly, over every path of wins and losses, where the circuit is at the quantile itself."""
    going, drawn, ends = {0: 1.0}, 0, {PASSED: 0, FAILED: 0}
    for look in sorted({contest.FIRST_LOOK, contest.SECOND_LOOK, most}):
        chances = numpy.convolve(
            [going.get(k, 0) for k in range(drawn + 1)],
            stats.binom.pmf(range(look - drawn + 1), look - drawn, 0.9),
        )
        going, drawn = {}, look
        for k, chance in enumerate(chances):
            if (decision := contest.decide(k, look)) in ends:
                ends[decision] += chance
            else:
                going[k] = chance
                assert decision.n_needed > look and decision.unit == "draws"
    assert 0.02 < ends[PASSED] <= 0.05
    assert 0 < ends[FAILED] <= 0.05


def test_a_hundred_draws_take_shis_ninety_six():
    assert [contest.decide(k, 100).outcome for k in (82, 95, 96)] == ["fail", "inconclusive", "pass"]


def test_errors_do_not_cancel_and_overshooting_does_not_win():
    rng, clean, corrupt = baselines(64)
    for own, outcome in ((0.9 * clean, "pass"), (3 * clean, "fail"), (clean + rng.normal(0, 5, 64), "fail")):
        row = findings("baselines", clean, corrupt, lambda v, x=own: x if v.role == "circuit" else clean / 2)[
            None
        ]
        assert (row["outcome"], row["n_draws"]) == (outcome, 36 if outcome == "pass" else 8)
        assert row["statistic"] == pytest.approx(numpy.mean((own - clean) ** 2))
        assert row["reference"] in [pytest.approx(numpy.mean(clean[:n] ** 2) / 4) for n in (16, 32, 64)]
        assert "shows little" in row["note"]


def test_a_tie_is_no_win_and_a_removal_that_helps_is_not_needed():
    _, clean, corrupt = baselines(64)
    assert findings("baselines", clean, corrupt, lambda v: corrupt)[None]["outcome"] == "fail"
    for rest, outcome in ((corrupt, "pass"), (2 * clean, "fail")):
        rows = findings("necessity", clean, corrupt, lambda v, x=rest: x if v.name == "complement" else clean)
        assert (rows[None]["outcome"], rows[None]["n_wins"]) == (outcome, 36)
    whole = findings("necessity", clean, corrupt, lambda v: corrupt, Graph(removed=[]))[None]
    assert (whole["outcome"], whole["score"]) == ("not applicable", 0)


@pytest.mark.parametrize(
    ("n", "above", "outcome"),
    [
        (4, 0, "inconclusive"),
        (16, 8, "inconclusive"),
        (16, 5, "inconclusive"),
        (128, 54, "inconclusive"),
        (128, 64, "pass"),
        (128, 21, "fail"),
    ],
)
def test_equivalence_needs_its_interval_within_the_margin(n, above, outcome):
    _, clean, corrupt = baselines(n)

    def row(times):
        both = numpy.tile(clean, times), numpy.tile(corrupt, times)
        leads = numpy.tile(numpy.where(numpy.arange(n) < above, 0.1, -0.1), times)
        return findings("equivalence", *both, lambda v: both[0] + leads)[None]

    assert row(1)["outcome"] == outcome
    if outcome == "inconclusive":
        assert f"About {row(1)['n_needed']:,} examples would decide it" in row(1)["note"]
        assert row(row(1)["n_needed"] // n + 2)["outcome"] != "inconclusive"


def test_equivalence_where_no_example_can_be_above_the_model():
    _, clean, corrupt = baselines(32)
    assert findings("equivalence", clean, corrupt, lambda v: clean)[None]["outcome"] == "pass"
    row = findings("equivalence", 0 * clean, clean, lambda v: clean / 100, metric="kl")[None]
    assert (row["outcome"], row["score"]) == ("not applicable", 1)


@pytest.mark.parametrize("kind", ["near", "far", "tied"])
def test_hsic_is_the_trace_of_centred_kernels(kind):
    rng, x, _ = baselines(60)
    y = {"near": x + rng.normal(size=60), "far": 40 + rng.standard_t(2, 60), "tied": x.round() % 2}[kind]
    width, centring = hsic.shared_width(x, y), numpy.eye(60) - 1 / 60
    assert width == pytest.approx(numpy.sort(abs(x[:, None] - y), axis=None)[1799])
    first, second = (centring @ numpy.exp(-((z[:, None] - z) ** 2) / 2 / width**2) @ centring for z in (x, y))
    expected = numpy.trace(first @ second) / 59**2
    assert hsic.hsic(hsic.features(x, width), hsic.features(y, width)) == pytest.approx(expected, rel=1e-4)


def test_independence():
    def row(n, seed, rest, shared=0):
        rng, clean, corrupt = baselines(n, seed)
        corrupt = corrupt + shared * (clean - 3)
        values = rest(clean - 3, corrupt, rng.normal(size=n))
        return findings("independence", clean, corrupt, lambda v: values)[None]

    unrelated = [row(40, seed, lambda x, corrupt, noise: noise) for seed in range(100)]
    assert 0 < sum(found["p_value"] <= 0.05 for found in unrelated) <= 10
    assert sum(found["outcome"] == "none found" for found in unrelated) >= 90
    curved = row(128, 0, lambda x, corrupt, noise: abs(x - 0.5) + noise / 4)
    assert (curved["outcome"], abs(curved["score"]) < 0.25) == ("fail", True)
    assert row(2, 0, lambda x, corrupt, noise: x)["outcome"] == "inconclusive"
    assert row(12, 0, lambda x, corrupt, noise: noise)["n_needed"] == 30
    template = row(128, 0, lambda x, corrupt, noise: corrupt, shared=0.5)
    assert (template["outcome"], template["p_value"]) == ("none found", 0.001)
    assert "128 examples would show a correlation from about 0.25" in template["note"]


@pytest.mark.parametrize(
    ("here", "there", "own_circuit", "outcome"),
    [
        (0.1, 0.1, None, "fail"),
        (0.9, 0.9, None, "pass"),
        (0.9, 0.6, None, "fail"),
        (0.9, 0.72, None, "inconclusive"),
        (0.9, 0.6, 0.62, "pass"),
        (0.6, 0.6, 1, "fail"),
    ],
)
def test_other_tasks(here, there, own_circuit, outcome):
    rng, clean, corrupt = baselines(64)
    shares = {
        None: here,
        "other": there,
        "nothing claimed on other": 0,
        "the own circuit of other": own_circuit,
    }
    noise = rng.normal(0, 0.1, 64)

    def values(variant):
        return corrupt + shares[variant.name] * (clean - corrupt + noise)

    other = OtherTask(own_circuit=own_circuit and GRAPH.fit(SHAPE, 0))
    row = findings("generalization", clean, corrupt, values, other_tasks={"other": other})[None]
    assert (row["outcome"], row["score"]) == (outcome, pytest.approx(there / here))


def test_rows_for_single_parts_are_corrected_for_their_number():
    """Each node is just at the bar, so any decision about one is an error."""
    graph, n_decided = Graph(nodes=SHAPE.names(nodes=True)[:20], groups={}), 0
    for seed in range(40):
        rng, clean, corrupt = baselines(32, seed)

        def values(variant, rng=rng, clean=clean, corrupt=corrupt):
            lost = 20 - variant.circuit.n_nodes
            return clean - 0.01 * lost * (clean - corrupt) + bool(lost) * rng.normal(0, 0.01, 32)

        rows = findings("minimality", clean, corrupt, values, graph)
        n_decided += any(row["outcome"] != "inconclusive" for row in rows.values())
    assert n_decided <= 4


@pytest.mark.parametrize(("signal", "size", "outcome"), [(0, 6, "fail"), (0, 30, "fail"), (9, 6, "pass")])
def test_stability_is_not_passed_by_noise_or_by_size(signal, size, outcome):
    rng, names, (_, clean, corrupt) = random.Random(0), SHAPE.names(nodes=True), baselines(32)
    scores = [{name: abs(rng.gauss()) + signal * (n < 6) for n, name in enumerate(names)} for _ in range(5)]
    folds = Folds([Graph(scores=some).top_n(size) for some in scores], 100)
    assert findings("stability", clean, corrupt, lambda v: clean, folds=folds)[None]["outcome"] == outcome


@pytest.mark.parametrize("n", [1, 2, 5, 64])
def test_the_audits_interval_is_the_views(n):
    rng, clean, corrupt = baselines(n)
    circuit = clean / 2 + rng.normal(size=n)
    [row] = arrays.scores(clean[None], corrupt[None], circuit[None], range(n))
    ours = intervals.ratio(circuit - corrupt, clean - corrupt)
    assert ours[:3] == pytest.approx((row["faithfulness"], row["ci_low"], row["ci_high"]), rel=1e-4)


@pytest.mark.parametrize("nearer", [True, False])
def test_rivals_that_stop_early_lose_and_win_as_on_every_example(nearer):
    rng, clean, corrupt = baselines(256)

    def with_error(size):
        errors = size * (clean - corrupt) * rng.lognormal(-0.125, 0.5, 256)
        return Values.of(range(256), clean, corrupt, clean - errors)

    own, rivals = with_error(0.5), [with_error(size) for size in rng.uniform(0, 1.2, 300)]
    rounds = contest._until_settled(own, [Variant("rival", str(n), None) for n in range(300)], nearer)
    asked = next(rounds)
    with pytest.raises(StopIteration) as end:
        while True:
            asked = rounds.send([rivals[int(x.name)].on(range(x.n_examples or 256)) for x in asked])
    stopped = end.value.value
    wins = [[contest._is_won(own, rival, nearer) for rival in some] for some in (stopped, rivals)]
    assert 100 < sum(wins[1]) < 200
    assert sum(a != b for a, b in zip(*wins, strict=True)) <= 3
    assert sum(len(rival.rows) for rival in stopped) < 300 * 256 / 2
