"""The commands that write a user's own files: init and export."""

import os
import shutil
from argparse import Namespace
from pathlib import Path

from circuitkit import data
from circuitkit.api.graph import Graph
from circuitkit.errors import InputError


def output_file(text: str, suffix: str | None = None) -> Path:
    """Checked before any work is done for it."""
    path = Path(text).expanduser()
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{path} cannot be written. Name a file in a folder that you can write to.")
    if suffix and path.suffix.lower() != suffix:
        raise InputError(f"{path}: the file is written as {suffix[1:].upper()}. End its name in {suffix}.")
    return path


def init(arguments: Namespace) -> None:
    starter, folder = data.FOLDER / "starter", Path(arguments.folder).expanduser()
    sources = sorted(path for path in starter.rglob("*") if path.is_file())
    targets = [output_file(str(folder / source.relative_to(starter))) for source in sources]
    for target in targets:
        if target.exists():
            raise InputError(f"{target} exists, and would be overwritten. Choose another folder.")
    for source, target in zip(sources, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        print(f"Wrote {target}")
    print(f"Next: circuitkit run {folder / 'study.yaml'}")


def export(arguments: Namespace) -> None:
    path = Path(arguments.circuit)
    graph = Graph.from_file(path if path.is_file() else data.files("circuits").get(arguments.circuit, path))
    graph.to_json(out := output_file(arguments.out, ".json"), arguments.format, arguments.model)
    print(f"Wrote {out}")
