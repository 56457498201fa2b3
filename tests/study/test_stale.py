"""Values that must not be served again."""

import math

import pytest

from tests.support.lab import query

METRIC = """
import os, sys
from pathlib import Path
sys.path.insert(0, str(Path(__file__).parents[1] / "library"))
from far_helper import SCALE

def margin(logits, clean_logits, lengths, labels):
    read = float((Path(__file__).parent / "scale.txt").read_text())
    return SCALE * read * float(os.environ.get("UNSEEN", 1)) * logits[:, -1].gather(1, labels).diff()[:, 0]
"""


@pytest.fixture
def scaled(lab, monkeypatch):
    """Runs a study whose metric is scaled from three places.

    Gives (computed, the scale that the store shows).
    """
    lab.run(interventions="zero")
    plain = lab.values()[0]
    lab.write("own/far_metric.py", METRIC)
    lab.write("own/scale.txt", "1")
    lab.write("library/far_helper.py", "SCALE = -1")
    monkeypatch.syspath_prepend(lab.folder / "own")
    lab.study(task={"path": "prompts.csv", "metric": "far_metric:margin"}, interventions="zero")
    return lambda **options: (lab.run(**options)[0], round(lab.values()[0] / plain, 3))


def test_a_helper_elsewhere_and_a_data_file_are_in_the_key(lab, scaled):
    assert [scaled(), scaled()] == [(2, 1), (0, 1)]
    lab.write("library/far_helper.py", "SCALE = -2")
    assert scaled() == (2, 2)
    lab.write("own/scale.txt", "3")
    assert [scaled(), scaled()] == [(2, 6), (0, 6)]
    lab.write("library/far_helper.py", "SCALE = -1")
    lab.write("own/scale.txt", "1")
    assert scaled() == (0, 1)


def test_fresh_computes_again_and_history_keeps_the_old_values(lab, scaled, monkeypatch):
    scaled()
    first, old = lab.record["run_id"], lab.scores("y_clean")
    monkeypatch.setenv("UNSEEN", "5")
    assert scaled() == (0, 1)
    assert "2 computed" in lab.cli("run", "study.yaml", "--fresh").out
    assert scaled() == (0, 5)
    assert lab.scores("y_clean") == pytest.approx({names: 5 * y for names, y in old.items()}, rel=1e-4)
    assert [row["y_clean"] for row in query(lab.store, "FROM history WHERE run_id = ?", first)] == [
        *old.values()
    ]


def test_a_nan_is_computed_again(lab, scaled, monkeypatch):
    monkeypatch.setenv("UNSEEN", "nan")
    assert math.isnan(scaled()[1])
    monkeypatch.delenv("UNSEEN")
    assert [scaled(), scaled()] == [(2, 1), (0, 1)]
    assert lab.sql("FROM failures") == []
