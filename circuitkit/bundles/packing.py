"""`circuitkit bundle`: the study is run again, from cached values, in a folder that has only copies."""

import json
import shutil
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from circuitkit.bundles.deriving import derive_store
from circuitkit.bundles.inputs import Packer
from circuitkit.bundles.layout import (
    FACTS,
    FORMAT,
    INSTRUCTIONS,
    PAGE,
    README,
    STORE,
    STUDY,
    Pin,
    check_can_be_packed,
    drawn_by,
)
from circuitkit.errors import InputError
from circuitkit.files import MB, write_text
from circuitkit.report.report import Report
from circuitkit.steps.run import Run, new_run
from circuitkit.store.manifests import read_manifest
from circuitkit.store.records import Fields
from circuitkit.study.models import plan_models
from circuitkit.study.plan import Plan
from circuitkit.study.planning import make_plan
from circuitkit.study.request import Request, open_study

_NAMES = ("task", "circuit", "intervention", "role", "variant", "key")


def bundle(request: Request, out: Path) -> int:
    """Write the bundle, and return how many files it has."""
    original = new_run(make_plan(request), repair=False)
    if not original.earlier or original.earlier[-1]["status"] != "finished":
        raise InputError(f"{request.store} has no finished run of `{request.name}`. Run the study first.")
    for model in original.plan.models:
        check_can_be_packed(model.located)
    with TemporaryDirectory() as name:
        packer = Packer(original.plan, folder := Path(name).resolve())
        write_text(folder / STUDY, yaml.safe_dump(packer.study(), sort_keys=False))
        packed = open_study(folder / STUDY)
        pins = _pins(original.plan, packed, packer.copies)
        packed = replace(packed, located={label: pin.located(folder) for label, pin in pins.items()})
        run = derive_store(make_plan(packed), original.folder, original.earlier[-1])
        if not run or _named_keys(run, run.log.record) != _named_keys(original, original.earlier[-1]):
            raise InputError(
                f"`{request.name}` has changed since its last run, or lacks results. Run it first."
            )
        Report(folder / STORE).save_html(folder / PAGE)
        facts = {
            "format": FORMAT,
            "study": request.name,
            "models": {label: pin._asdict() for label, pin in pins.items()},
            "versions": run.log.record["versions"],
            "drawn_by": drawn_by(),
        }
        write_text(folder / FACTS, json.dumps(facts, indent=1))
        write_text(folder / README, INSTRUCTIONS)
        return _pack(folder, out, _private_folders(original.plan, folder))


def _pins(plan: Plan, packed: Request, copies: dict[str, str]) -> dict[str, Pin]:
    """Return the exact weights of each model, by its label in the bundle."""
    on_hub = {model.label: model.located for model in plan.models if model.located.commit}
    return {
        model.label: Pin(model.located.source, model.located.commit)
        if model.located.commit
        else Pin(model.entry.name, copies[model.entry.name])
        for model in plan_models(replace(packed, located=on_hub))
    }


def _named_keys(run: Run, record: Fields) -> Counter[tuple[object, ...]]:
    """Return each result's key with its names.

    A model's name is its place in the study, since its path changes.
    """
    places = {model["model"]: place for place, model in enumerate(record["models"])}
    rows = read_manifest(run.folder, record["manifest"], "model", *_NAMES)
    return Counter((places[row["model"]], *(row[name] for name in _NAMES)) for row in rows)


def _private_folders(plan: Plan, own: Path) -> set[str]:
    folders = (plan.request.folder, Path.home(), own)
    return {f"{folder}/" for folder in folders if folder != folder.parent}


def _pack(folder: Path, out: Path, private: set[str]) -> int:
    """Write the archive, with no times or owners. The file appears only when it is whole."""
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
