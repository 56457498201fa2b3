"""F, intervals, bands and verdicts, on made-up values."""

import numpy
import pytest
from scipy import stats

from benchmarks.synthetic import write_store
from circuitkit.statistics import arrays
from tests.support.lab import query
from tests.support.statistics import picked, ratio_with_interval


def draw(rng, shape, gap=3.0, share=0.7):
    """Skewed, correlated values whose true F is `share`."""
    corrupt, gaps = rng.normal(size=shape), rng.gamma(4, 0.75, shape) - 3 + gap
    return corrupt + gaps, corrupt, corrupt + share * gaps + rng.standard_t(5, shape) * (0.5 + abs(gaps) / 4)


@pytest.mark.parametrize("n", [2, 3, 8, 11, 12, 40, 300])
def test_scores(tmp_path, n):
    clean, corrupt, circuit = draw(numpy.random.default_rng(n), (12, n))
    write_store(tmp_path, [{}] * 12, clean, corrupt, circuit)
    rows = query(tmp_path, "FROM scores")
    for row, *values in zip(rows, clean, corrupt, circuit, strict=True):
        means = [y.mean() for y in values]
        assert picked(row, "y_clean", "y_corrupt", "y_circuit") == pytest.approx(means)
        assert picked(row, "n_examples", "recovered") == pytest.approx((n, means[2] / means[0]))
        expected = ratio_with_interval(values[2] - values[1], values[0] - values[1])
        assert picked(row, "faithfulness", "ci_low", "ci_high") == pytest.approx(expected, rel=1e-4, abs=1e-5)
        crosses = any(expected[1] < boundary <= expected[2] for boundary in (0.5, 0.8))
        assert row["uncertain"] == (crosses if row["band"] else None)
        changes = stats.ttest_rel(values[2], values[0]).confidence_interval()
        assert picked(row, "change", "change_low", "change_high") == pytest.approx(
            (means[2] - means[0], *changes), rel=1e-4, abs=1e-5
        )
        assert (row["band"] is None) == (row["why_no_band"] is not None)


def test_intervals_cover_93_to_97_percent(tmp_path):
    rng, trials = numpy.random.default_rng(0), 2000
    clean, corrupt, first = draw(rng, (trials, 256))
    second = first - 0.1 * (clean - corrupt) + rng.normal(size=first.shape)
    results = [{"task": str(trial), "circuit": name} for name in "ab" for trial in range(trials)]
    write_store(
        tmp_path,
        results,
        numpy.tile(clean, (2, 1)),
        numpy.tile(corrupt, (2, 1)),
        numpy.vstack([first, second]),
    )
    for source, truth in [("scores WHERE circuit = 'a'", 0.7), ("compare('a', 'b')", 0.1)]:
        [row] = query(
            tmp_path,
            f"SELECT count(*) AS n, avg(({truth} BETWEEN ci_low AND ci_high)::INT) AS p FROM {source}",
        )
        assert row["n"] == trials
        assert 0.93 <= row["p"] <= 0.97


def test_a_gap_that_cannot_be_told_from_zero_gives_no_finite_interval(tmp_path):
    write_store(tmp_path, [{}] * 400, *draw(numpy.random.default_rng(1), (400, 256), gap=0))
    [row] = query(
        tmp_path,
        "SELECT avg((isinf(ci_high) AND status = 'noisy' AND band IS NULL)::INT) AS p FROM scores",
    )
    assert row["p"] > 0.92


def test_bands_and_verdicts_at_their_edges(tmp_path):
    cases = {
        (0.8, 1.1875): ("strong", "faithful"),
        (0.875, 1.25): ("strong", "overshoots"),
        (1.25, 0.875): ("strong", "overshoots"),
        (1.0, 0.7999): ("strong", "fragile under ablation"),
        (0.7999, 0.8): ("moderate", "fragile under patching"),
        (0.5, -2.0): ("moderate", "poor"),
        (0.4999, 0.0): ("low", "poor"),
    }
    results = [
        {"circuit": str(case), "intervention": name} for case in cases for name in ("patching", "zero")
    ]
    write_store(tmp_path, results, 1.0, 0.0, numpy.array(list(cases)).reshape(-1, 1).repeat(2, axis=1))
    bands, pillars = query(tmp_path, "FROM scores")[::2], query(tmp_path, "FROM pillars")
    pairs = zip(bands, pillars, strict=True)
    assert {
        picked(p, "patching_score", "ablation_score"): (s["band"], p["verdict"]) for s, p in pairs
    } == cases


@pytest.mark.parametrize("value", [numpy.nan, numpy.inf, -numpy.inf])
@pytest.mark.parametrize("column", range(3))
def test_a_value_that_is_not_finite(tmp_path, column, value):
    values = draw(numpy.random.default_rng(2), (2, 9))
    values[column][1, 4] = value
    write_store(tmp_path, [{}, {}], *values)
    whole, broken = query(tmp_path, "FROM scores")
    assert whole["status"] == "ok"
    assert picked(broken, "status", "faithfulness", "ci_low", "band", "recovered") == ("error", *[None] * 4)


def test_a_band_needs_more_than_the_empty_circuit_and_the_background(tmp_path):
    rng = numpy.random.default_rng(3)
    cases = {  # the circuit's F, the empty circuit's, and its background's
        (0.9, 0.0, 0.1): ("strong", None),
        (0.9, 0.89, 0.1): (None, "it cannot be told from the empty circuit"),
        (0.6, 0.9, 0.1): (None, "it does worse than the empty circuit"),
        (0.9, 0.0, 0.89): (None, "it cannot be told from its background alone"),
        (0.3, 0.3, 0.3): ("low", None),
    }
    results = []
    for case in cases:
        floors = {role: f"{role} of {case}" for role in ("empty", "background")}
        results.append({"intervention": "zero", "tags": floors})
        results += [{"intervention": "zero", "role": role, "key": key} for role, key in floors.items()]
    write_store(tmp_path, results, 1.0, 0.0, rng.normal(numpy.ravel(list(cases))[:, None], 0.05, (15, 64)))
    for view in ("scores", "history"):
        assert [picked(row, "band", "why_no_band") for row in query(tmp_path, f"FROM {view}")] == [
            *cases.values()
        ]


def test_a_band_goes_by_the_paired_interval_whether_or_not_the_values_are_read(tmp_path):
    rng = numpy.random.default_rng(5)
    clean, corrupt, empty = draw(rng, (1, 48), share=0.7)
    gains = numpy.linspace(0, 0.8, 60)[:, None] * (clean - corrupt) + rng.normal(0, 0.5, (60, 48))
    own = {"intervention": "zero", "tags": {"empty": "e"}}
    results = [{"intervention": "zero", "role": "empty", "key": "e"}, *[own] * 60]
    write_store(tmp_path, results, clean, corrupt, numpy.vstack([empty, empty + gains]))
    scores = query(tmp_path, "FROM scores")
    for row, gain in zip(scores, gains, strict=True):
        least = ratio_with_interval(gain, (clean - corrupt)[0])[1]
        beats_it = least >= 0.1 * (1 - row["empty_score"])
        assert (row["band"] is not None) == (beats_it or row["faithfulness"] < 0.5)
    assert {None, "strong"} <= {row["band"] for row in scores}


def test_intervals_cover_with_repeated_rows():
    """Each of 64 examples comes from 1 to about 20 times."""
    rng, covered = numpy.random.default_rng(4), []
    for _ in range(20):
        examples = numpy.repeat(numpy.arange(64), rng.geometric(0.25, 64))
        values = (y[:, examples] for y in draw(rng, (100, 64)))
        covered += [
            row["ci_low"] <= 0.7 <= row["ci_high"] for row in arrays.scores(*values, examples.tolist())
        ]
    assert 0.92 <= numpy.mean(covered) <= 0.97
