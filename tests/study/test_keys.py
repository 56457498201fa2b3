"""Every option that can change a value changes its key; and a new record needs no edit elsewhere."""

import random
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from circuitkit.discovery import METHODS
from circuitkit.interventions import INTERVENTIONS
from circuitkit.study import schema
from tests.support.lab import ROOT, read_csv

# For each key of a study, a change of it. None says that it changes no result of a given circuit.
CHANGES = {
    schema.ModelEntry: {
        "name": None,  # the weights' content stands for these two: see test_cache.py
        "revision": None,
        "chat": None,  # it changes the tokens: see test_templates.py
        "backend": None,  # both give the same values: see test_backends.py
        "device_map": None,  # an offloaded model gives the same values: see test_architectures.py
        "max_memory": None,
        "trust_remote_code": None,  # the code is then part of the weights' identity
        "dtype": "bfloat16",
        "process_weights": False,
        "prepend_bos": False,
    },
    schema.TaskEntry: {
        "name": None,
        "encoding": None,
        "lower_is_better": None,
        "path": "other.csv",
        "metric": "prob_diff",
        "columns": {"clean": "corrupt", "corrupt": "clean"},
        "literal_answers": True,
        "align": False,
        "generate": True,
        "pattern": None,  # it needs `generate`: see below
    },
    schema.MeanSet: {
        "over": "corrupt",
        "group_by": "half",
        "path": "other.csv",
        "align": "start",
        "draws": 2,
    },
}
SECTIONS = {schema.ModelEntry: "model", schema.TaskEntry: "task", schema.MeanSet: "mean"}
OPTIONS = [
    (SECTIONS[section], key, x)
    for section, changes in CHANGES.items()
    for key, x in changes.items()
    if x is not None
]
# The interventions whose values an option can change, where that is not all.
REACH = {
    "process_weights": {"zero", "knockout-zero"},
    "mean": {"mean", "mean-positional", "resample", "knockout-mean"},
    "draws": {"resample"},
}


def test_no_key_of_a_study_is_forgotten():
    for section, changes in CHANGES.items():
        assert changes.keys() == section.model_fields.keys()


@pytest.mark.parametrize(("section", "key", "value"), OPTIONS)
def test_an_option_changes_the_keys_of_the_results_that_it_reaches(lab, section, key, value):
    rows = [
        {"clean": row["clean"], "corrupt": row["corrupt"], "half": n % 2}
        | {side: row[side].strip() for side in ("correct", "incorrect")}
        for n, row in enumerate(read_csv(lab.folder / "prompts.csv"))
    ]
    rows[0]["corrupt"] = f"So {rows[0]['corrupt']}"
    lab.write("prompts.csv", rows)
    lab.write(
        "other.csv", [row | {"clean": row["clean"].replace(" ", " the ", 1)} for row in rows[:1]] + rows[1:]
    )
    usual = {"model": {"name": str(lab.model)}, "task": {"path": "prompts.csv"}, "mean": {}}
    named = [name for name in INTERVENTIONS if name != "optimal"]  # it needs rows to spare: see test_masks.py

    def keys(study):
        [candidate, *_] = lab.plan(**study).candidates
        return {name: candidate.setting.keys.result(candidate.circuit, name) for name in named}

    before, after = keys(usual), keys(usual | {section: usual[section] | {key: value}})
    reach = (
        {"mean-positional"}
        if (section, key) == ("mean", "align")
        else REACH.get(key if key in REACH else section, set(named))
    )
    assert {name for name in before if before[name] != after[name]} == reach


def test_every_option_of_every_method_changes_its_key(lab, telling):
    entries = [
        {"discover": "eap-ig", "edges": 9},
        {"discover": "shrink", "target": 0.5, "start": "circuits/edges.json"},
    ]
    planned = {one.entry.discover: one for one in lab.plan(circuits=entries).discoveries}
    others = {"mask", "das", "mean-difference"}  # in test_masks.py, and below
    assert {*planned, *others} == {name for name, method in METHODS.items() if method.options}
    lab.write("start.txt", "m0 m1")
    other = lab.plan(circuits=[entries[1] | {"start": "start.txt"}]).discoveries[0]
    assert other.key != planned["shrink"].key

    @given(st.lists(st.integers(1, 1000), min_size=2, max_size=2, unique=True))
    def differ(counts):
        usual = planned["eap-ig"]
        first, second = (replace(usual, entry=usual.entry.model_copy(update={"steps": n})) for n in counts)
        assert first.key != second.key

    differ()


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("das", {"site": "m1", "position": "end-1", "rank": 2, "steps": 7}),
        ("mean-difference", {"site": "m1", "position": "end", "against": "other.txt"}),
    ],
)
def test_every_option_of_a_direction_changes_its_key(lab, telling, method, changes):
    assert changes.keys() == METHODS[method].options.keys()
    lab.write("other.txt", "When Tom met Amy\nWhen Ben met Eve\n")
    entries = [
        {"discover": method, "site": "r1"} | one for one in ({}, *({k: x} for k, x in changes.items()))
    ]
    assert len({lab.plan(circuits=[entry]).discoveries[0].key for entry in entries}) == len(entries)


def test_each_setting_of_generation_changes_the_keys(lab):
    settings = [{}, {"pattern": "b"}, {"generate": {"max_new_tokens": 5}}, {"generate": {"temperature": 1}}]
    tasks = [{"path": "prompts.csv", "generate": True, "pattern": "a"} | keys for keys in settings]
    assert len({lab.plan(task=task).settings[0].keys.examples for task in tasks}) == len(tasks)


RESAMPLE = """
import random
from dataclasses import replace

from circuitkit.interventions.intervention import Intervention


def _with_donors(examples, seed):
    donors = random.Random(seed).sample(list(examples), len(examples))
    pairs = zip(examples, donors)
    return [replace(e, corrupt=d.clean, counterparts=counterparts(e.clean, d.clean)) for e, d in pairs]


def counterparts(clean, donor):
    return tuple(max(0, index + len(donor) - len(clean)) for index in range(len(clean)))


DONOR = Intervention(
    name="donor",
    rank=9,
    phrase="its value on another prompt",
    colour="#000000",
    is_ablation=IS_ABLATION,
    replace=lambda sources: sources.corrupt_run(),
    prepare=_with_donors,
    paired=True,
)
"""
SCALED = """
from circuitkit.discovery.method import Method, Option


def _score(session, part):
    scores = session.attributions(part.examples, [1.0], part.catalog)
    return (scores + part.options["offset"]) * (-1 if part.options["negated"] else 1)


OPTIONS = {"offset": Option(float, 100.0, "X", "to add"), "negated": Option(bool, True, None, "or not")}
SHIFTED = Method("shifted", _score, options=OPTIONS, gradients=True)
"""
DRIVER = """
import json, sys
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.report.report import Report
from circuitkit.steps.run import new_run
from circuitkit.study.planning import make_plan
from circuitkit.study.request import open_study

for study in sys.argv[1:]:
    evaluate(new_run(make_plan(open_study(study))), Submit(), quiet=True)
Report("results", study="first").save_html("page.html")
"""


def test_an_intervention_and_a_method_are_one_file_each(lab, telling):
    package = shutil.copytree(ROOT / "circuitkit", lab.folder / "circuitkit")
    (package / "interventions/donor.py").write_text(RESAMPLE.replace("IS_ABLATION", "True"))
    other = RESAMPLE.replace("IS_ABLATION", "False").replace('"donor"', '"probe"')
    (package / "interventions/probe.py").write_text(other)
    (package / "discovery/methods/shifted.py").write_text(SCALED)
    lab.write("whole.json", {"removed": []})
    lab.write("fewer.csv", random.Random(0).sample(telling, 20))
    found = [
        {"discover": "eap", "nodes": 3, "name": "plain"},
        {"discover": "shifted", "nodes": 3, "name": "zeroes", "offset": 0, "negated": False},
        {"discover": "shifted", "nodes": 3, "name": "usual"},
    ]
    keys = {
        "circuits": ["circuits/heads.json", "whole.json"],
        "interventions": ["patching", "donor", "probe"],
    }
    studies = {
        "first": {},
        "reseeded": {"seed": 1},
        "fewer": {"task": "fewer.csv"},
        "found": {"circuits": found, "interventions": "patching"},
    }
    for name, changes in studies.items():
        lab.study(**keys | changes).rename(f"{name}.yaml")
    subprocess.run([sys.executable, "-c", DRIVER, *(f"{name}.yaml" for name in studies)], check=True)

    runs = {row["study"]: row for row in lab.sql("FROM runs")}
    assert (runs["reseeded"]["computed"], runs["reseeded"]["cached"]) == (4, 2)
    assert runs["fewer"]["examples_computed"] == 4 * 20  # and under patching, none
    scores = {
        (r["study"], r["circuit"], r["intervention"]): r["faithfulness"] for r in lab.sql("FROM scores")
    }
    assert scores["first", "whole", "donor"] == pytest.approx(1, abs=1e-4)
    assert len({round(scores[key], 4) for key in scores if key[1] == "heads" and key[0] != "fewer"}) == 3
    assert "its value on another prompt" in (lab.folder / "page.html").read_text()
    script = (lab.store / "views.sql").read_text()
    with chdir(lab.store):
        judged = duckdb.connect().execute(script).sql("SELECT DISTINCT intervention FROM pillars").fetchall()
    assert judged == [("donor",)]
    plain, zeroes, usual = (
        [row["score"] for row in lab.sql("FROM attributions WHERE circuit = ? ORDER BY name", f"{name}-3")]
        for name in ("plain", "zeroes", "usual")
    )
    assert zeroes == pytest.approx(plain) and usual == pytest.approx([-x - 100 for x in plain], abs=1e-3)
