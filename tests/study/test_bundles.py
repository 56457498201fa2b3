"""Packing a study for review, and checking it on another machine."""

import csv
import getpass
import io
import json
import shutil
import socket
import zipfile

import pytest
import yaml
from openpyxl import Workbook
from pyarrow import parquet

from circuitkit.store.folder import Folder
from circuitkit.store.results import rewrite, stored_results
from tests.support.lab import HEADS, Lab, contents, query
from tests.support.models import save_model

METRIC = """
from pathlib import Path

SCALE = float(Path(__file__).with_name("scale.txt").read_text())

def first(logits, clean_logits, lengths, labels):
    return SCALE * logits[:, -1, 0]
"""


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "small")


@pytest.fixture
def lab(tmp_path, small_model, capsys, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "Jane Doe").mkdir()
    return Lab(folder, small_model, capsys, request)


def packed(lab, **keys):
    lab.run(**keys)
    outcome = lab.cli("bundle", lab.folder / "study.yaml", "--out", "paper.zip")
    assert outcome.status == 0, outcome.err
    with zipfile.ZipFile("paper.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def verified(lab, files, *flags):
    with zipfile.ZipFile("other.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return lab.cli("verify", "other.zip", *flags)


def test_a_bundle_is_anonymous_and_verifies_without_the_authors_files(lab, tmp_path):
    book = Workbook()
    book.properties.creator = "Jane Doe"
    for line in csv.reader((lab.folder / "prompts.csv").read_text().splitlines()):
        book.active.append(line)
    book.save(lab.folder / "prompts.xlsx")
    lab.write("circuits/heads.json", HEADS | {"description": "By Jane Doe"})
    keys = {"task": str(lab.folder / "prompts.xlsx"), "mean": {"path": str(lab.folder / "prompts.csv")}}
    keys |= {"interventions": ["patching", "mean", "denoising"], "maps": "stream", "attention": True}
    files = packed(lab, circuits=["circuits", {"discover": "eap", "edges": 30}], audit="equivalence", **keys)
    scores = lab.scores()
    for name, content in files.items():
        if name.endswith(".parquet"):
            content = str(parquet.read_table(io.BytesIO(content)).to_pylist()).encode()
        private = ["Jane Doe", str(tmp_path.parent), f"/{getpass.getuser()}/", f'"{socket.gethostname()}"']
        assert not [text for text in private if text.encode() in content + name.encode()], name
    zipfile.ZipFile("paper.zip").extractall("unpacked")
    rows = query("unpacked/results", "FROM scores")
    assert {(row["circuit"], row["intervention"]): row["faithfulness"] for row in rows} == scores
    assert query("unpacked/results", "SELECT DISTINCT position FROM maps ORDER BY ALL")[0]["position"] == "S1"

    shutil.rmtree(lab.folder)
    before = contents(tmp_path)
    sample, whole = lab.cli("verify", "paper.zip"), lab.cli("verify", "paper.zip", "--all")
    assert (sample.status, whole.status, contents(tmp_path)) == (0, 0, before)
    assert "Recomputed 21 of 29 results" in sample.out and "Recomputed 29 of 29" in whole.out
    assert float(whole.out.split("largest difference is ")[1].split()[0]) < 1e-4


def test_a_changed_value_or_input_and_a_hostile_bundle_are_caught(lab, tmp_path):
    assert "Run the study first" in lab.cli("bundle", lab.folder / "study.yaml", "--out", "x.zip").err
    files = packed(lab, interventions="zero")
    lab.study(interventions="mean")
    assert "has changed since" in lab.cli("bundle", lab.folder / "study.yaml", "--out", "x.zip").err

    zipfile.ZipFile("paper.zip").extractall(forged := tmp_path / "forged")
    store = Folder(str(forged / "results"))
    for file in stored_results(store).files:
        table = store.read_table("results", file.name)
        better = table.drop_columns("y_circuit").append_column(
            "y_circuit", [table["y_circuit"].to_numpy() + 0.25]
        )
        rewrite(store, [(better, file.blocks)])
        store.delete("results", file.name)
    outcome = verified(lab, {str(path.relative_to(forged)): x for path, x in contents(forged).items()})
    assert (outcome.status, "The largest difference is 0.25" in outcome.out) == (1, True)

    study, [circuit] = (
        yaml.safe_load(files["study.yaml"]),
        [name for name in files if name.endswith("heads.json")],
    )
    for changes, message in (
        ({circuit: json.dumps({"nodes": ["m0"]})}, "not those of its study"),
        ({"../escaped.txt": "x"}, "outside its folder"),
        ({"study.yaml": json.dumps(study | {"task": str(lab.folder / "prompts.csv")})}, "outside the bundle"),
        (
            {"bundle.json": json.dumps({"format": 1, "models": {"m": {"repository": "/x", "revision": ""}}})},
            "damaged",
        ),
    ):
        outcome = verified(lab, files | changes)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    writing = {"store": str(tmp_path / "escaped"), "expect": [{"sql": "FROM read_text('missing/*')"}]}
    assert verified(lab, files | {"study.yaml": json.dumps(study | writing)}).status == 0
    assert not list(tmp_path.rglob("escaped*"))
    assert "not a whole zip" in lab.cli("verify", lab.folder / "prompts.csv").err


def test_a_bundles_code_runs_only_if_trusted(lab, tmp_path):
    lab.write("mine.py", METRIC)
    lab.write("scale.txt", "2")
    files = packed(lab, task={"path": "prompts.csv", "metric": "mine:first"}, interventions="patching")
    touching = files | {"mine.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n{METRIC}"}
    outcome = verified(lab, touching)
    assert (outcome.status, "--trust-code" in outcome.err, (tmp_path / "ran").exists()) == (2, True, False)
    assert verified(lab, files, "--trust-code").status == 0
