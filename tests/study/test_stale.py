"""Values that must not be served again."""

import math
import shutil
import time
from datetime import datetime, timedelta

import pytest
import torch
from safetensors.torch import save_file

from circuitkit.engine.scoring import Scoring
from tests.support.lab import contents, query

METRIC = """
import os, sys
from pathlib import Path
sys.path.insert(0, str(Path(__file__).parents[1] / "library"))
from far_helper import SCALE

def margin(logits, clean_logits, lengths, labels):
    read = float((Path(__file__).parent / "scale.txt").read_text())
    unseen = float(dict(os.environ).get("UNSEEN", 1))
    return SCALE * read * unseen * logits[:, -1].gather(1, labels).diff()[:, 0]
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


def install(folder, name, version, source, requires=()):
    """As pip would lay a package out."""
    for old in folder.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in requires)]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines]))
    (info / "top_level.txt").write_text(name)
    (folder / f"{name}.py").write_text(source)


def test_packages_variables_and_files_that_native_code_opens_are_in_the_key(lab, monkeypatch):
    packages = lab.folder / "site-packages"
    install(packages, "outer", "1.0", "", requires=["inner>=1", "absent; extra == 'docs'"])
    install(packages, "inner", "1.0", "")
    monkeypatch.syspath_prepend(packages)
    save_file({"scale": torch.ones(1)}, "probe.safetensors")
    source = """
import os, outer
from safetensors.torch import load_file

def margin(logits, clean_logits, lengths, labels):
    return load_file("probe.safetensors")["scale"] * float(os.getenv("GAIN", 1)) * logits[:, -1, 0]
"""
    lab.write("probed.py", source)
    lab.study(task={"path": "prompts.csv", "metric": "probed:margin"}, interventions="zero")
    assert [lab.run(), lab.run()] == [(2, 0), (0, 2)]
    first = lab.values()
    for name in ("outer", "inner"):
        install(packages, name, "1.1", "", requires=["inner>=1"])
        assert [lab.run(), lab.run()] == [(2, 0), (0, 2)]
    monkeypatch.setenv("GAIN", "2")
    assert lab.run() == (2, 0)
    save_file({"scale": torch.full((1,), 3.0)}, "probe.safetensors")
    assert [lab.run(), lab.run()] == [(2, 0), (0, 2)]
    assert lab.values() == pytest.approx([6 * value for value in first], rel=1e-5)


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


POWER = """
import os

def margin(logits, clean_logits, lengths, labels):
    return -logits[:, -1].gather(1, labels).diff()[:, 0] ** int(dict(os.environ)["UNSEEN"])
"""


@pytest.fixture
def powered(lab, telling, monkeypatch):
    """Runs so many rows, under a metric whose power no key sees. Gives F."""
    lab.write("power.py", POWER)
    monkeypatch.setenv("UNSEEN", "1")

    def run(n, store="results", **keys):
        task = {"path": "prompts.csv", "metric": "power:margin"}
        lab.study(task=task, interventions="patching", n_examples=n, store=store, **keys)
        lab.run()
        return [row["faithfulness"] for row in query(store, "FROM scores WHERE study = 'study'")]

    return run


def test_fresh_retires_all_that_a_users_metric_gave_before(lab, powered, monkeypatch):
    found = {"circuits": ["circuits", {"discover": "eap", "nodes": 4, "held_out": False}]}
    powered(16)
    old = powered(8, **found)
    monkeypatch.setenv("UNSEEN", "3")
    powered(16)
    lab.run(fresh=True)
    assert powered(17) == pytest.approx(powered(17, "empty"), abs=1e-4)
    assert query(lab.store, "FROM runs")[-1]["examples_computed"] == 2
    assert powered(8, **found) == pytest.approx(powered(8, "empty", **found), abs=1e-4) != old


def test_a_value_is_never_set_beside_other_baselines(lab, powered, monkeypatch):
    powered(8)
    monkeypatch.setenv("UNSEEN", "3")
    shutil.rmtree(lab.store / "baselines")
    assert powered(9) == pytest.approx(powered(9, "empty"), abs=1e-4)
    assert query(lab.store, "FROM runs")[-1]["examples_computed"] == 2 * 9


def test_stores_that_disagree_are_not_merged(lab, powered, monkeypatch):
    powered(8)
    monkeypatch.setenv("UNSEEN", "3")
    powered(8, "laptop")
    before = contents(lab.store)
    refused = lab.cli("merge", "laptop")
    assert (refused.status, "different values for the same 8 examples" in refused.err) == (2, True)
    assert contents(lab.store) == before


def test_a_clock_that_runs_backwards_changes_no_choice(lab, monkeypatch, caplog):
    class Yesterday(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(days=1)

    lab.run(interventions="zero")
    lab.run(fresh=True)
    old, real = lab.values(), Scoring.values
    monkeypatch.setattr(Scoring, "values", lambda self: real(self) + 1)
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    for module in ("store.records", "steps.record"):
        monkeypatch.setattr(f"circuitkit.{module}.datetime", Yesterday, raising=False)
    lab.run(fresh=True)
    assert lab.run() == (0, 2)
    assert lab.values() == pytest.approx([value + 1 for value in old])
    assert "Check both machines' clocks" in caplog.text
