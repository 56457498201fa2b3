"""F, intervals, bands and verdicts, on made-up values."""

import numpy
import pytest

from benchmarks.synthetic import write_store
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
        assert row["uncertain"] == (expected[1] < 0.8 <= expected[2])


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
        tmp_path, "SELECT avg((isinf(ci_low) AND isinf(ci_high) AND uncertain)::INT) AS p FROM scores"
    )
    assert row["p"] > 0.92


def test_bands_and_verdicts_at_their_edges(tmp_path):
    cases = {
        (0.8, 1.5): ("strong", "faithful"),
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
