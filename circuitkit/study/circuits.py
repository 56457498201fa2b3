"""Finding a study's circuit files."""

import glob
from pathlib import Path

from circuitkit import data
from circuitkit.circuits.formats import READERS
from circuitkit.errors import InputError, choices, shown
from circuitkit.study.request import Request
from circuitkit.study.tasks import Warn


def find_files(request: Request, text: str, warn: Warn) -> list[Path]:
    """A built-in name, a file, a folder or a glob."""
    built_in, path = data.files("circuits"), request.path(text)
    if (name := text.casefold().replace("_", "-")) in built_in:
        if path.exists():
            warn(f"`{text}` is taken as the built-in circuit. For {path}, write `./{text}`.")
        return [built_in[name]]
    if path.is_file():
        return [path]
    if path.is_dir():
        found = sorted(path.iterdir())
    else:
        pattern = str(Path(text).expanduser())
        matches = glob.glob(pattern, root_dir=request.folder, recursive=True)  # noqa: PTH207 - may be absolute
        found = [request.folder / match for match in sorted(matches)]
    visible = [path for path in found if not path.name.startswith(".")]
    files = [path for path in visible if path.suffix.lower() in READERS and not path.is_dir()]
    if others := sorted(set(visible) - set(files)):
        warn(f"`{text}`: {len(others)} entries are not circuit files and are left out, such as {others[0]}.")
    if not files:
        hint = "Check the path." if Path(text).suffix or "/" in text else choices(text, built_in)
        raise InputError(f"{shown(text, 200)} matches no circuit file in {request.folder}. {hint}")
    return files
