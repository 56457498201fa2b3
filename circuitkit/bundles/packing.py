"""`circuitkit bundle`: the study is run again, from cached values, in a folder that has only copies."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from circuitkit.bundles.inputs import Packer
from circuitkit.errors import InputError
from circuitkit.files import MB, write_text
from circuitkit.flows.executor import Submit
from circuitkit.flows.study import evaluate
from circuitkit.models.locate import Located
from circuitkit.report.paths import without_folders
from circuitkit.report.report import Report
from circuitkit.steps.missing import models_to_load
from circuitkit.steps.run import Run, new_run
from circuitkit.store.folder import Folder
from circuitkit.store.merging import copy_what_is_used
from circuitkit.study.plan import Plan
from circuitkit.study.planning import make_plan
from circuitkit.study.request import Request, open_study

FORMAT = 1
STUDY, STORE, PAGE, FACTS = "study.yaml", "results", "report.html", "bundle.json"
_README = f"""{PAGE} is the report, and {STUDY} the study. {FACTS} has the models' revisions.

To recompute a sample of the results on your own machine, install circuitkit and run

    circuitkit verify THIS-FILE.zip

To query every example's value, unpack this file and run

    circuitkit sql --store {STORE} "FROM scores"
"""


def bundle(request: Request, out: Path) -> int:
    """Returns how many files it has."""
    original = new_run(make_plan(request), repair=False)
    if not original.earlier or original.earlier[-1]["status"] != "finished":
        raise InputError(f"{request.store} has no finished run of `{request.name}`. Run the study first.")
    with TemporaryDirectory() as name:
        folder, plan = Path(name).resolve(), original.plan
        write_text(folder / STUDY, yaml.safe_dump(Packer(plan, folder).study(), sort_keys=False))
        copy_what_is_used(original.folder, Folder(str(folder / STORE)), original.earlier[-1])
        pinned = {model.label: model.located for model in plan.models if model.located.commit}
        run = new_run(make_plan(replace(open_study(folder / STUDY), located=pinned)))
        if models_to_load(run):
            raise InputError(
                f"`{request.name}` has changed since its last run, or lacks results. Run it first."
            )
        evaluate(run, Submit(), quiet=True)
        _anonymise(run, original)
        Report(folder / STORE).save_html(folder / PAGE)
        write_text(folder / FACTS, json.dumps(_facts(run, pinned), indent=1))
        write_text(folder / "README.txt", _README)
        return _pack(folder, out, _private_folders(plan, folder))


def _facts(run: Run, pinned: dict[str, Located]) -> dict[str, Any]:
    models = {
        label: {"repository": model.source, "revision": model.commit} for label, model in pinned.items()
    }
    return {
        "format": FORMAT,
        "study": run.plan.request.name,
        "models": models,
        "versions": run.log.record["versions"],
    }


def _anonymise(run: Run, original: Run) -> None:
    """The record takes the device and the versions of the study's last run."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        return without_folders(value) if isinstance(value, str) else value

    record, last = run.log.record, original.earlier[-1]
    record |= {key: cleaned(record[key]) for key in ("warnings", "resolved", "models")}
    record |= {
        "host": "",
        "pid": 0,
        "source": f"../{STUDY}",
        "device": last["device"],
        "versions": last["versions"],
    }
    if "dictionaries" in record:  # from the bundle's folder
        sources = record["dictionaries"].items()
        record["dictionaries"] = {
            key: f"dictionaries/{key}" if isinstance(x, str) else x for key, x in sources
        }
    run.folder.write_json("runs", run.run_id, record)


def _private_folders(plan: Plan, own: Path) -> set[str]:
    folders = (plan.request.folder, Path.home(), own)
    return {f"{folder}/" for folder in folders if folder != folder.parent}


def _pack(folder: Path, out: Path, private: set[str]) -> int:
    """With no times or owners. The file appears only when it is whole."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in (path for path in paths if path.stat().st_size < 256 * MB):
        content = path.read_bytes()
        if found := next((text for text in private if text.encode() in content), None):
            raise InputError(
                f"{path.name} has the path {found}, which would tell who you are. Remove it there."
            )
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as beside:
        with zipfile.ZipFile(whole := Path(beside, out.name), "w") as archive:
            for path in paths:
                entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
                entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
                with path.open("rb") as source, archive.open(entry, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
        whole.replace(out)
    return len(paths)
