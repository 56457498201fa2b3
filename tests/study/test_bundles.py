"""Packing a study for review, and checking it on another machine."""

import csv
import getpass
import io
import json
import random
import shutil
import socket
import zipfile

import pyarrow
import pytest
import torch
import yaml
from openpyxl import Workbook
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from circuitkit.bundles.model_folder import write_model
from circuitkit.bundles.pages import is_same_page
from circuitkit.bundles.unpacking import unpack
from circuitkit.errors import InputError
from circuitkit.models.locate import locate
from circuitkit.store.folder import Folder
from circuitkit.store.results import rewrite, stored_results
from tests.support.lab import HEADS, Lab, contents, query
from tests.support.models import CONFIGS, save_model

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
            {"bundle.json": json.dumps({"format": 2, "models": {"m": {"repository": "/x", "revision": ""}}})},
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


def test_two_files_of_one_stem_stay_apart(lab):
    lab.write("c/h.json", HEADS)
    lab.write("c/h.txt", "a0.h0 m1")
    packed(lab, circuits=["c/h.json", {"path": "c/h.txt", "name": "other"}], interventions="zero")
    zipfile.ZipFile("paper.zip").extractall("unpacked")
    scores = {row["circuit"]: row["faithfulness"] for row in query("unpacked/results", "FROM scores")}
    assert scores == {name: score for (name, _), score in lab.scores().items()}
    assert scores["h"] != scores["other"]

    swapped = [
        {"path": "c/h.json", "name": "other"},
        "c/h.txt",
    ]  # every value is cached, under the other name
    lab.study(circuits=swapped, interventions="zero")
    assert "has changed since" in lab.cli("bundle", lab.folder / "study.yaml", "--out", "x.zip").err


def test_a_packed_model_and_prompt_file_say_nothing_of_their_author(lab, tmp_path):
    secret = shutil.copytree(lab.model, tmp_path / "doe-lab-run")
    for name in ("training_args.bin", "hf_token.txt", "notes.jinja"):
        (secret / name).write_text("doe-lab")
    for name in ("config.json", "tokenizer_config.json"):
        added = {"_name_or_path": "doe-lab/model", "doe-lab": 1, "finetuning_task": "doe-lab"}
        (secret / name).write_text(json.dumps(json.loads((secret / name).read_text()) | added))
    save_file(load_file(secret / "model.safetensors"), secret / "weights", {"format": "pt", "by": "doe-lab"})
    (secret / "weights").replace(secret / "model.safetensors")
    (lab.folder / "linked").symlink_to(secret)
    lab.write(
        "prompts.csv", ("Prompts of doe-lab, é\n" + (lab.folder / "prompts.csv").read_text()).encode("cp1252")
    )
    task, expect = (
        {"path": "prompts.csv", "encoding": "cp1252"},
        [{"sql": "FROM scores WHERE study = 'doe-lab'"}],
    )
    files = packed(lab, model="./linked", task=task, interventions="zero", expect=expect)
    assert not [name for name, content in files.items() if b"doe-lab" in name.encode() + content]
    assert "inputs/1/linked/config.json" in files
    assert lab.cli("verify", "paper.zip", "--all").status == 0


@pytest.mark.parametrize("family", CONFIGS)
def test_a_model_that_is_written_anew_is_the_same_model(tmp_path, family, monkeypatch):
    monkeypatch.setattr("circuitkit.bundles.model_folder.SHARD_VALUES", 9000)
    write_model(locate(str(save_model(tmp_path / "a", family)), None, tmp_path), tmp_path / "b", chat=False)
    old, new = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, attn_implementation="eager") for name in "ab"
    )
    tokens = torch.arange(20)[None]
    assert torch.equal(old(tokens).logits, new(tokens).logits)


def edit_tables(store, kind, change):
    """As a forger would who knows the format: each file gets a sound checksum."""
    for key, footer in store.survey(kind).items():
        table = store.read_table(kind, key)
        rows = pyarrow.Table.from_pylist([row | change(row) for row in table.to_pylist()], table.schema)
        store.write_table(kind, key, rows, footer)


def edit_json(store, kind, change):
    for key in store.survey(kind):
        store.write_json(kind, key, change(store.read_json(kind, key)))


def edit_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def passing(row):
    return {"tags": [(name, "edited" if name == "outcome" else tag) for name, tag in row["tags"]]}


def doubled(graph):
    return graph | {"scores": {name: 2 * score for name, score in graph["scores"].items()}}


FORGERIES = {
    "results/manifests": [
        lambda store, _: edit_tables(store, "manifests", passing),
        lambda store, _: edit_tables(store, "manifests", lambda row: {"nodes": row["nodes"] and ["m0"]}),
    ],
    "results/prompts": [lambda store, _: edit_tables(store, "prompts", lambda row: {"clean": "Other"})],
    "results/predictions": [
        lambda store, _: edit_tables(store, "predictions", lambda row: {"answer_rank": 1})
    ],
    "results/attributions": [lambda store, _: edit_tables(store, "attributions", lambda row: {"score": 1})],
    "results/runs": [lambda store, _: edit_json(store, "runs", lambda record: record | {"warnings": ["x"]})],
    "results/views.sql": [lambda _, folder: edit_text(folder / "results/views.sql", "0.8", "0.1")],
    "report.html": [lambda _, folder: edit_text(folder / "report.html", "heads", "tails")],
    "a predicted token": [lambda store, _: edit_tables(store, "baselines", lambda row: {"answer_rank": 1})],
    "a score of discovery": [lambda store, _: edit_json(store, "graphs", doubled)],
}


def forged(lab, folder, forge):
    shutil.rmtree(folder, ignore_errors=True)
    zipfile.ZipFile("paper.zip").extractall(folder)
    forge(Folder(str(folder / "results")), folder)
    return verified(lab, {str(path.relative_to(folder)): x for path, x in contents(folder).items()}, "--all")


def test_all_that_a_reviewer_reads_is_derived_again(lab, tmp_path):
    circuits = ["circuits/heads.json", {"discover": "eap", "edges": 30}]
    packed(lab, circuits=circuits, interventions="patching", audit="equivalence", n_examples=12)
    assert forged(lab, tmp_path / "forged", lambda *_: None).status == 0
    for named, forgeries in FORGERIES.items():
        for forge in forgeries:
            outcome = forged(lab, tmp_path / "forged", forge)
            assert (outcome.status, named in outcome.out) == (1, True), (named, outcome)


def test_changes_within_rounding_cannot_add_up_to_another_f(lab, tmp_path, tiny_model, telling_rows):
    lab.write("prompts.csv", telling_rows[:24])
    packed(lab, model={"name": str(tiny_model), "dtype": "bfloat16"}, interventions="patching")
    step = 0.045 * max(max(abs(row["y_clean"]), abs(row["y_corrupt"])) for row in lab.sql("FROM examples"))

    def nudged(row):
        return {"y_circuit": row["y_circuit"] + step, "y_corrupt": row["y_corrupt"] - step}

    outcome = forged(lab, tmp_path / "forged", lambda store, _: edit_tables(store, "results", nudged))
    beyond = [line for line in outcome.out.splitlines() if line.startswith("Beyond")]
    assert outcome.status == 1 and any(", F)" in line for line in beyond)
    assert not [line for line in beyond if "example" in line]


def test_a_zip_that_is_damaged_anywhere_is_refused_or_whole(lab, tmp_path):
    files, rng = packed(lab, interventions="zero"), random.Random(0)
    good = (tmp_path / "paper.zip").read_bytes()
    for number in range(150):
        at = len(good) - 1 - rng.randrange(2000) if number % 3 else rng.randrange(len(good))
        end = good[at + 1 :] if number % 10 else b""
        (tmp_path / "bad.zip").write_bytes(good[:at] + bytes([good[at] ^ rng.randrange(1, 256)]) + end)
        (folder := tmp_path / "bad" / str(number)).mkdir(parents=True)
        try:
            unpack(tmp_path / "bad.zip", folder, trust_code=False)
        except InputError:
            continue
        assert set(contents(folder).values()) <= set(files.values())
    (tmp_path / "bad.zip").write_bytes(good[: len(good) // 2])
    assert lab.cli("verify", "bad.zip").status == 2


def test_a_page_may_differ_only_in_the_last_digits_of_its_shapes():
    page = b'<path d="M 289.506223 77 " style="stroke: #0072b2"/><td>0.5001</td>'
    assert is_same_page(page, page.replace(b"506223 77", b"506224 77.000001"))
    for old, new in [
        (b"289.5", b"289.6"),
        (b"0.5001", b"0.5002"),
        (b"0072b2", b"0073b2"),
        (b" 77 ", b" 77 1 "),
    ]:
        assert not is_same_page(page, page.replace(old, new))
