"""Opening a stranger's bundle: it may read nothing outside its folder, and runs no code unless trusted."""

import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from circuitkit.bundles.inputs import TASK_KEYS
from circuitkit.bundles.layout import FACTS, FORMAT, STORE, STUDY, Pin
from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.units import Dictionary
from circuitkit.discovery.options import CIRCUIT_KEYS
from circuitkit.errors import InputError, at, shown
from circuitkit.files import MB, parse_json, read_text
from circuitkit.models.locate import repository_of
from circuitkit.models.transcoder_files import config_of, is_transcoders
from circuitkit.study.circuits import find_files
from circuitkit.study.request import Request, open_study
from circuitkit.study.schema import Study

MOST_FILES, MOST_GROWTH = 200_000, 200  # a bundle unpacks to at most so many times its size
_PIN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)? [0-9a-f]{40}|\./inputs/.+ [0-9a-f]{32}")


def unpack(file: Path, folder: Path, trust_code: bool) -> Request:
    with at(file):
        _extract(file, folder)
        pins = _pins(folder)
        request = open_study(folder / STUDY, folder / STORE)
        if any(model.trust_remote_code for model in request.study.model):
            raise InputError("its study would run a model's own code, which no bundle does. Ask for another.")
        for text in _paths(request.study):
            if not _stays_inside(text):
                raise InputError(
                    f"its study reads {shown(text)}, outside the bundle. Ask for another bundle."
                )
        for dictionary in _dictionaries(request):
            if dictionary.folder and not Path(dictionary.folder).is_relative_to(folder.resolve()):
                raise InputError(
                    f"it reads {shown(dictionary.folder)}, outside the bundle. Ask for another bundle."
                )
            if dictionary.folder and is_transcoders(dictionary) and config_of(dictionary).files:
                raise InputError(
                    "its transcoders list files of their own, as no bundle's do. Ask for another."
                )
        if (code := next(_code(request), None)) and not trust_code:
            raise InputError(f"it needs {code}, which is code. Read that, and then pass `--trust-code`.")
        pinned = {label: pin.located(folder) for label, pin in pins.items()}
        for label, pin in pins.items():
            if (
                repository_of(re.sub(r"@.*| \(\w+=.*", "", label)) != pin.repository
                and label != pin.repository
            ):
                raise InputError(
                    f"its {FACTS} gives another model for {shown(label)}. Ask for another bundle."
                )
    # An expectation's SQL could read any file, and bears on no value.
    return replace(request, study=request.study.model_copy(update={"expect": []}), located=pinned)


def _stays_inside(text: str) -> bool:
    return not (
        text.startswith(("/", "~")) or ".." in PurePosixPath(text).parts or "\\" in text or ":" in text[:3]
    )


def _extract(file: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            for entry in entries:
                if not _stays_inside(entry.filename):
                    raise InputError(
                        f"{shown(entry.filename)} would land outside its folder. Do not use this file."
                    )
            if len({PurePosixPath(entry.filename.casefold()) for entry in entries}) < len(entries):
                raise InputError("two of its files have the same name. Do not use this file.")
            size, room = sum(entry.file_size for entry in entries), shutil.disk_usage(folder).free
            if len(entries) > MOST_FILES or size > min(room, MOST_GROWTH * file.stat().st_size + 64 * MB):
                raise InputError(
                    f"it unpacks to {len(entries):,} files and {size // MB:,} MB, which is past the "
                    "limit or the room on the disk. Check where it came from."
                )
            archive.extractall(folder)
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 - zipfile and its decompressors raise many kinds
        raise InputError(
            f"this is not a whole zip file ({error}). Check the path, or fetch it again."
        ) from None
    if not all((folder / name).exists() for name in (FACTS, STUDY, STORE)):
        raise InputError(f"it lacks {FACTS}, {STUDY} or {STORE}/. Use a file that `circuitkit bundle` wrote.")


def _pins(folder: Path) -> dict[str, Pin]:
    facts = parse_json(read_text(folder / FACTS, MB))
    try:
        if int(facts["format"]) > FORMAT:
            raise InputError("a later circuitkit wrote it. Upgrade circuitkit.")
        if int(facts["format"]) < FORMAT:
            raise InputError(
                "an earlier circuitkit wrote it. Ask its author to run and bundle the study again."
            )
        pins = {label: Pin(**model) for label, model in facts["models"].items()}
        is_sound = all(
            _PIN.fullmatch(" ".join(pin)) and _stays_inside(pin.repository) for pin in pins.values()
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError):
        is_sound = False
    if not is_sound:
        raise InputError(f"its {FACTS} is damaged. Fetch the bundle again.")
    return pins


def _paths(study: Study) -> Iterator[str]:
    texts = [study.mean.path, *(entry.name for entry in study.model)]
    for task in (task for key in TASK_KEYS for task in getattr(study, key)):
        texts += [task.path or task.name, getattr(task, "circuit", None)]
    texts += [getattr(entry, key) for entry in study.circuits for key in ("path", *CIRCUIT_KEYS)]
    return filter(None, texts)


def _dictionaries(request: Request) -> Iterator[Dictionary]:
    study = request.study
    for entry in study.circuits:
        yield from (one.starting_at(request.folder) for one in entry.given_dictionaries.values())
    texts = [getattr(entry, key) for entry in study.circuits for key in ("path", *CIRCUIT_KEYS)]
    for text in filter(None, [*texts, *(task.circuit for task in study.generalization)]):
        with suppress(InputError):  # it names a circuit of the study, or planning refuses it
            for path in find_files(request, text, lambda warning: None):
                yield from read_graph(path).dictionaries.values()


def _code(request: Request) -> Iterator[str]:
    for dictionary in _dictionaries(request):
        if dictionary.release:  # some of sae-lens's loaders unpickle what they download
            yield f"sae-lens to fetch and load {shown(str(dictionary))}"
    for task in (task for key in TASK_KEYS for task in getattr(request.study, key)):
        if ":" in (task.metric or ""):
            yield f"the metric {shown(task.metric)}"
    for model in request.study.model:
        if model.chat and request.path(model.name).is_dir():
            yield f"the chat template of {shown(model.name)}"
