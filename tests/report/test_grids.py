"""Several models in one study: one table, and paired differences between them."""

import numpy
import pyarrow
import pytest
from scipy import stats
from transformers import AutoModelForCausalLM

from circuitkit import Report
from circuitkit.store.store import read, rows
from tests.support.models import gpt2_tokenizer, save_model


def test_a_grid_is_one_table_with_differences_across_models(lab, telling):
    other = save_model(lab.folder / "other", tokenizer=gpt2_tokenizer())
    model = AutoModelForCausalLM.from_pretrained(other).requires_grad_(False)
    model.transformer.h[1].mlp.c_proj.weight *= 0.8
    model.save_pretrained(other)
    lab.run(model=[str(lab.model), "other"], interventions="patching")

    def side(name):
        found = lab.sql("FROM examples WHERE circuit = 'heads' AND model = ?", name)
        clean, corrupt, circuit = (
            numpy.array([x[y] for x in found]) for y in ("y_clean", "y_corrupt", "y_circuit")
        )
        score = (circuit - corrupt).mean() / (clean - corrupt).mean()
        return score, (circuit - corrupt - score * (clean - corrupt)) / (clean - corrupt).mean()

    [row] = lab.sql("FROM compare('heads', 'heads') WHERE model_a = 'other'")
    (first, errors), (second, others) = side("other"), side(row["model_b"])
    reach = stats.t.ppf(0.975, 23) * stats.sem(errors - others)
    expected = (24, first - second, first - second - reach, first - second + reach)
    assert tuple(row[name] for name in ("n_examples", "difference", "ci_low", "ci_high")) == pytest.approx(
        expected, rel=1e-4
    )
    assert len(lab.sql("FROM comparisons WHERE model_a = model_b")) == 4

    text = repr(Report(lab.store))
    assert text.count("Faithfulness, over 24 examples") == 1
    assert f"{row['difference']:+z.2f}" in text.partition("Across models")[2]


def test_the_interval_across_models_covers_the_difference():
    rng, shape = numpy.random.default_rng(0), (1000, 128)
    shared, noise = rng.gamma(4, 0.75, shape), rng.normal(size=shape)
    gaps = [scale * shared + rng.normal(0, 0.5, shape) for scale in (1, 2)]
    kept = [
        share * gap + noise + rng.normal(0, 0.5, shape) for share, gap in zip((0.7, 0.6), gaps, strict=True)
    ]
    trials, examples = numpy.indices(shape)
    columns = [x.ravel().tolist() for x in (trials, examples, kept[0], gaps[0], kept[1], gaps[1])]

    def differences(database):
        names = ("trial", "first_copy", "kept_a", "gap_a", "kept_b", "gap_b")
        database.register("pairs", pyarrow.table(dict(zip(names, columns, strict=True))))
        database.execute("CREATE TABLE trials AS SELECT *, 1e-6 AS degenerate_below FROM pairs")
        return rows(database, "FROM _ratio_differences('trials')")

    found = read(None, differences)
    assert len(found) == 1000
    assert stats.binomtest(sum(x["ci_low"] <= 0.1 <= x["ci_high"] for x in found), 1000, 0.95).pvalue > 0.01
