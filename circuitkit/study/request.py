"""A study together with its name and the folder that its paths start from."""

import os
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from circuitkit import data
from circuitkit.circuits.graph import Graph
from circuitkit.errors import InputError, at, printable
from circuitkit.files import MB, read_text
from circuitkit.models.card import Card
from circuitkit.models.locate import Located
from circuitkit.prompts.table import Table
from circuitkit.sections import validate
from circuitkit.store.places import resolve
from circuitkit.study.schema import Study
from circuitkit.study.yaml_text import parse_yaml

MAX_BYTES = 4 * MB
BUILT_IN = "the built-in studies"


class HeldFacts(NamedTuple):
    """What planning needs of a model that a caller holds."""

    located: Located
    card: Card
    tokenizer: Any  # Hugging Face's
    name: str  # that it was loaded by


@dataclass(frozen=True)
class Request:
    name: str
    study: Study
    folder: Path
    store: str  # its location
    source: str | None = None  # the study file, from the store if that is a folder
    chosen: Collection[str] = ()  # the interventions that were chosen for the caller, who did not name them
    renewal: str | None = None  # names this request, if it is to compute everything afresh
    seen: frozenset[str] = frozenset()  # the marks of pairs that no circuit is to be scored on
    together: bool = False  # whether every circuit avoids the pairs that any of them was found on
    # What Python callers hand over in place of files, under the `path` that the study gives it.
    tables: Mapping[str, Table] = field(default_factory=dict)
    graphs: Mapping[str, Graph] = field(default_factory=dict)
    models: Mapping[str, HeldFacts] = field(default_factory=dict)  # under its `name`
    located: Mapping[str, Located] = field(default_factory=dict)  # hub models whose revision is known

    def afresh(self, fresh: bool = True) -> "Request":
        return replace(self, renewal=uuid.uuid4().hex[:16]) if fresh else self

    def asks_for(self, intervention: str) -> bool:
        """Say whether the user named it. One that is only a default is left out where it does not apply."""
        return "interventions" in self.study.model_fields_set and intervention not in self.chosen

    def path(self, text: str) -> Path:
        return self.folder / Path(text).expanduser()


def open_study(study: str | Path, store: str | Path | None = None) -> Request:
    """Open a study file, or a built-in study, whose store is in the current folder."""
    path, built_in = Path(study).expanduser(), data.files("studies")
    if not path.is_file() and str(study).casefold() in built_in:
        path = built_in[str(study).casefold()]
        folder = path.parent
    elif path.is_file():
        folder = path.absolute().parent
    else:
        raise InputError(
            f"{study}: there is no such file. Give a study file, or one of: {', '.join(built_in)}."
        )
    text = read_text(path, MAX_BYTES)
    with at(path):
        if (content := parse_yaml(text)) is None:
            raise InputError("the file is empty. `circuitkit init` writes a study to start from.")
        parsed = validate(Study, content)
        location = resolve(parsed.store, Path.cwd() if path in built_in.values() else folder)
    location, name = store_of(str(store)) if store else location, parsed.name or path.stem
    if printable(name) != name:
        raise InputError(f"{printable(str(path))}: the file's name is not UTF-8. Rename it.")
    start = None if "://" in location else Path(location).resolve()
    source = os.path.relpath(path.resolve(), start) if start else str(path.resolve())
    return Request(name, parsed, folder, location, BUILT_IN if path in built_in.values() else source)


def check_name_is_free(request: Request, earlier: str | None) -> None:
    """`earlier` is the source of the last run under this name. A file that has moved keeps its name."""
    if earlier is None or request.source is None:
        return
    # After a merge from a bucket, one path may be absolute and the other start from the store.
    ours, other = (Path(request.store, source).resolve() for source in (request.source, earlier))
    if ours != other and (earlier == BUILT_IN or other.is_file()):
        raise InputError(
            f"{request.store} has a study `{request.name}` from "
            f"{earlier if earlier == BUILT_IN else other}, whose "
            "scores this one would hide. Give this study a `name` of its own, or use another store."
        )


def is_study_file(text: str) -> bool:
    return Path(text).suffix.lower() in (".yaml", ".yml", ".json") and not Path(text).expanduser().is_dir()


def store_of(text: str) -> str:
    """Return the location that `--store` means: itself, or the store of the study file that it names."""
    return open_study(text).store if is_study_file(text) else resolve(text)
