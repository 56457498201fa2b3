"""A damaged store gives the right rows, or an error that names the file; and the next run repairs it."""

import json
import os
import shutil
import subprocess
import sys

import duckdb
import pytest

from circuitkit import InputError, Store
from circuitkit.store.places import Disk
from tests.store.test_store import FIXTURES
from tests.support.lab import query


def flip(path, at=0.3):
    content = bytearray(path.read_bytes())
    start = int(len(content) * at)
    content[start : start + 8] = bytes(255 - byte for byte in content[start : start + 8])
    path.write_bytes(content)


def edit_record(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    "a result altered": ("results", flip),
    "a result's footer altered": ("results", lambda path: flip(path, 0.9)),
    "a manifest altered": ("manifests", flip),
    "a manifest deleted": ("manifests", os.remove),
    "prompts altered": ("prompts", flip),
    "a bad date": ("runs", lambda path: edit_record(path, started_at="yesterday")),
    "a bad count": ("runs", lambda path: edit_record(path, computed="many")),
}
ROWS = "FROM examples JOIN prompts USING (example) ORDER BY ALL"


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_an_error_that_names_the_file(lab, name):
    lab.run(interventions=["patching", "zero"])
    (kind, damage), before = DAMAGE[name], lab.sql(ROWS)
    damage(path := min((lab.store / kind).iterdir()))
    asked = lab.cli("sql", ROWS)
    assert (asked.status, asked.out) == (2, "")
    assert path.name in asked.err.partition("error:")[2]
    lab.run()
    assert lab.sql(ROWS) == before
    assert lab.cli("sql", "FROM history").err == ""


@pytest.mark.parametrize("kind", ["baselines", "cache/means"])
def test_an_altered_input_is_computed_again(lab, kind):
    lab.run(interventions="mean")
    expected = lab.values()
    flip(min((lab.store / kind).iterdir()))
    shutil.rmtree(lab.store / "results")
    lab.run()
    assert lab.sql("FROM examples") == query(lab.store, "FROM examples WHERE y_clean IS NOT NULL")
    assert lab.values() == expected


def test_format_1_is_checked_too(tmp_path):
    store = shutil.copytree(FIXTURES / "format-1/store", tmp_path / "store")
    flip(path := max((store / "results").iterdir()), 0.001)
    with pytest.raises(InputError, match=path.name):
        query(store, "FROM history")


def test_a_lost_manifest_of_an_earlier_run(lab, caplog):
    lab.run(interventions="zero")
    [first] = (lab.store / "manifests").iterdir()
    lab.run(interventions=["patching", "zero"], circuits="circuits/heads.json")
    first.unlink()
    with pytest.raises(InputError, match=first.name):
        lab.sql("FROM history")
    lab.run()
    assert "the runs leave the view `history`" in caplog.text
    assert lab.sql("FROM runs")[0]["status"] == "lost"
    assert len(lab.sql("FROM scores")) == 2


def test_copies_that_sync_tools_make_change_nothing(lab, monkeypatch):
    lab.run()
    views = ["FROM scores", "FROM history", ROWS, "SELECT run_id FROM runs", "FROM predictions"]
    before = list(map(lab.sql, views))
    for path in list(lab.store.glob("*/*.*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    assert list(map(lab.sql, views)) == before
    with monkeypatch.context() as patch, duckdb.connect() as database:
        patch.chdir(lab.store)
        assert database.execute((lab.store / "views.sql").read_text()).sql("FROM scores").shape[0] == 8
    assert lab.run() == (0, 8)
    assert lab.cli("sql", "FROM scores").err == ""


@pytest.mark.parametrize("moment", range(1, 5))
def test_a_query_during_a_compaction(lab, monkeypatch, moment):
    """The compaction falls just after the query's nth look at the result files."""
    lab.run(interventions=["patching", "zero"])
    before, looks = lab.sql("FROM examples"), []

    def compacting(real):
        def look(self, name, *others):
            found = real(self, name, *others)
            if name.startswith("results") and looks.append(name) is None and len(looks) == moment:
                Store(lab.store).compact()
            return found

        return look

    for method in ("list", "local"):
        monkeypatch.setattr(Disk, method, compacting(getattr(Disk, method)))
    assert lab.sql("FROM examples") == before
    assert len(list((lab.store / "results").iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf_8(lab):
    lab.write(os.fsdecode(b"circuits/caf\xe9.txt"), "m0")
    assert lab.cli("run", lab.study(interventions="zero"), "--keep-going").status == 1
    assert len(lab.sql("FROM scores")) == 2
    assert "name is not UTF-8" in lab.sql("FROM failures")[0]["cause"]


def test_times_are_in_utc():
    code = (
        "import sys, circuitkit; print(circuitkit.Store(sys.argv[1]).sql('SELECT min(started_at) FROM "
        "runs').fetchall()[0][0])"
    )
    command = [sys.executable, "-c", code, FIXTURES / "format-1/store"]
    printed = subprocess.check_output(command, env=os.environ | {"TZ": "Asia/Tokyo"}, text=True)
    assert printed.startswith("2026-12-26 07:08") and printed.endswith("+00:00\n")
