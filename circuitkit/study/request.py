"""A study together with its name and the folder that its paths start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from circuitkit import data
from circuitkit.circuits.graph import Graph
from circuitkit.errors import InputError, at
from circuitkit.files import MB, read_text
from circuitkit.prompts.table import Table
from circuitkit.sections import validate
from circuitkit.store.places import resolve
from circuitkit.study.schema import Study
from circuitkit.study.yaml_text import parse_yaml

MAX_BYTES = 4 * MB


@dataclass(frozen=True)
class Request:
    name: str
    study: Study
    folder: Path
    store: str  # its location
    # What Python callers hand over in place of files, under the `path` that the study gives it.
    tables: Mapping[str, Table] = field(default_factory=dict)
    graphs: Mapping[str, Graph] = field(default_factory=dict)

    def path(self, text: str) -> Path:
        return self.folder / Path(text).expanduser()


def open_study(study: str | Path, store: str | Path | None = None) -> Request:
    """A study file, or a built-in study, whose store is in the current folder."""
    path, built_in = Path(study), data.files("studies")
    if not path.is_file() and str(study).casefold() in built_in:
        path, folder = built_in[str(study).casefold()], Path.cwd()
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
        location = resolve(parsed.store, folder)
    return Request(path.stem, parsed, folder, resolve(store) if store else location)
