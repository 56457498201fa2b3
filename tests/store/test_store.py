"""The store's format, its upkeep, and the ways to read it."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import duckdb
import pandas
import pytest

from circuitkit import InputError, Report, Store
from circuitkit.store.folder import FORMAT
from tests.support.lab import PROMPTS, contents, query, read_csv
from tests.support.models import pretrained

FIXTURES = Path(__file__).parent / "fixtures"
# A stored value never changes. Its judgement is today's, which may withhold what a release gave.
JUDGED_ANEW = {"status": ["noisy"], "band": [None], "verdict": [None], "uncertain": [None, True]}


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_every_released_format_opens_whole(tmp_path, fixture):
    """`expected.json` has the rows and columns that the release gave for each view. Never regenerate it."""
    store = shutil.copytree(fixture / "store", tmp_path / "store")
    for view, expected in json.loads((fixture / "expected.json").read_text()).items():
        columns = ", ".join(expected[0])
        found = query(store, f"SELECT to_json(t) AS row FROM (SELECT {columns} FROM {view} ORDER BY ALL) t")
        assert len(found) == len(expected)
        for row, old in zip(found, expected, strict=True):
            for name, value in json.loads(row["row"]).items():
                if value not in JUDGED_ANEW.get(name, ()):
                    expected_value = pytest.approx(old[name]) if isinstance(value, float) else old[name]
                    assert value == expected_value, (view, name)
    assert query(store, "FROM scores WHERE (band IS NULL) = (why_no_band IS NULL)") == []
    Report(store).save_html(tmp_path / "report.html")


def test_an_earlier_audit_is_migrated_by_the_first_run_and_by_no_query(lab, monkeypatch):
    shutil.copytree(FIXTURES / "format-2/store", lab.store)
    before, findings = contents(lab.store), lab.sql("FROM audit")
    assert [row["earlier_rules"] for row in findings] == [True] * 18
    assert contents(lab.store) == before

    lab.run(name="later", interventions="zero")
    monkeypatch.setattr("circuitkit.store.migrations.audits._findings", None)  # they are stored now
    monkeypatch.setenv("CIRCUITKIT_CACHE", str(lab.folder / "another machine"))
    assert lab.sql("FROM audit") == findings
    rewritten = {path.name for path, content in before.items() if path.read_bytes() != content}
    assert rewritten == {"store.json", "views.sql"}
    monkeypatch.chdir(lab.store)
    plain = duckdb.connect().execute((lab.store / "views.sql").read_text())
    assert plain.execute("FROM audit").to_arrow_table().to_pylist() == findings

    assert lab.cli("remove", findings[0]["study"], "--yes", "--store", lab.store).status == 0
    assert len(list((lab.store / "manifests").iterdir())) == 1


@pretrained
def test_a_study_that_ran_in_format_1_keeps_its_cache(lab):
    """With its time's defaults named, only the empty circuit under each ablation is new."""
    folder = shutil.copytree(FIXTURES / "format-1/study", lab.folder / "old")
    study = (folder / "study.yaml").read_text()
    (folder / "study.yaml").write_text(study + "mean: {align: start}\nsplit: {shuffle: false}\n")
    before, files = query(folder / "results", "FROM examples"), contents(folder / "results/results")
    assert re.search(
        r"0 computed, 12 cached. The cache saved (\d+) of \1 values",
        lab.cli("run", folder / "study.yaml").out,
    )
    assert query(folder / "results", "FROM examples") == before
    assert files.items() <= contents(folder / "results/results").items()
    assert json.loads(lab.cli("diff", folder / "study.yaml", "--format", "json").out) == []
    known = [
        row["above_empty"] is not None
        for row in query(folder / "results", "FROM history WHERE intervention = 'zero'")
    ]
    assert known == [False] * 3 + [True] * 3

    (folder / "study.yaml").write_text(study)
    assert lab.cli("run", folder / "study.yaml").status == 0
    runs = [row["run_id"] for row in query(folder / "results", "FROM runs")]
    changed = json.loads(lab.cli("diff", folder / "study.yaml", runs[0], runs[2], "--format", "json").out)
    causes = {(row["circuit"], row["intervention"]): row["cause"] for row in changed if not row["test"]}
    assert causes["edges", "mean-positional"].startswith("changed default of mean.align")
    assert causes["eap-nodes-3", "patching"].startswith("changed default of split.shuffle")
    assert ("edges", "mean") not in causes


def test_a_newer_format_is_refused_and_left_alone(lab):
    lab.run()
    lab.write("results/store.json", {"format": FORMAT + 1})
    before = contents(lab.store)
    for command in (("run", "study.yaml"), ("sql", "FROM scores"), ("report",), ("compact",), ("clean",)):
        outcome = lab.cli(*command)
        assert outcome.status == 2
        assert f"has store format {FORMAT + 1}" in outcome.err
    assert contents(lab.store) == before


def test_plain_duckdb_and_pandas_read_it(lab, monkeypatch):
    lab.run()
    monkeypatch.chdir(lab.store)
    with duckdb.connect() as database:
        database.execute(Path("views.sql").read_text())
        assert database.sql("FROM scores").to_arrow_table().to_pylist() == lab.sql("FROM scores")
    frame = pandas.read_parquet("manifests").merge(pandas.read_parquet("results"), on="key")
    assert sorted(frame.query("role == 'circuit'")["y_circuit"]) == sorted(lab.values())


def test_compaction_and_cleaning_keep_every_result(lab):
    lab.run()
    before, store = lab.sql("FROM examples"), Store(lab.store)
    assert store.compact() == (4, 1)
    assert store.clean() > 0
    assert list((lab.store / "cache/means").iterdir()) == []
    assert lab.run() == (0, 8)
    assert lab.sql("FROM examples") == before
    lab.write("circuits/new.txt", "m1")
    assert lab.run() == (4, 8)


def test_a_path_stays_text(lab):
    lab.store = lab.folder / "it's [a] study=1 *"
    assert lab.run(store=lab.store.name) == (8, 0)
    assert len(lab.sql("FROM scores")) == 8


def test_sql_formats(lab):
    rows = read_csv(PROMPTS)
    rows[0] |= {"clean": '=HYPERLINK("a")', "corrupt": '=HYPERLINK("b")'}
    lab.write("prompts.csv", rows)
    lab.run(interventions="zero")
    text = "SELECT clean, -1.5::DOUBLE AS x, 'inf'::DOUBLE AS y FROM prompts LIMIT 1"
    assert json.loads(lab.cli("sql", text, "--format", "json").out) == lab.sql(text)
    cells = list(csv.reader(io.StringIO(lab.cli("sql", text, "--format", "csv").out)))
    assert cells == [["clean", "x", "y"], ['\'=HYPERLINK("a")', "-1.5", "inf"]]
    assert rows[0]["clean"] in lab.cli("sql", text).out
    assert lab.cli("sql", "FROM scores LIMIT 0", "--format", "json").out == "[]\n"
    for (view,) in Store(lab.store).sql("SELECT name FROM (SHOW TABLES) WHERE name[1] <> '_'").fetchall():
        assert isinstance(json.loads(lab.cli("sql", f"FROM {view}", "--format", "json").out), list)


@pytest.mark.parametrize(
    "text", ["SELEC 1", "SELECT colour FROM scores", "FROM nowhere", "", "FROM 'no.csv'"]
)
def test_a_bad_query_is_bad_input(lab, text):
    lab.run(interventions="zero")
    assert lab.cli("sql", text)[:2] == (2, "")


def test_no_store(tmp_path):
    with pytest.raises(InputError, match="no store in"):
        Store(tmp_path)
