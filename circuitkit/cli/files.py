"""The command export, and the check of any file that a command is to write."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from circuitkit import data
from circuitkit.api.graph import PICTURES, Graph
from circuitkit.circuits.directions import SUFFIXES as ARRAYS
from circuitkit.errors import InputError
from circuitkit.study.request import store_of


def output_file(text: str, *suffixes: str) -> Path:
    """Check a file that is to be written, before any work is done for it."""
    path = Path(text).expanduser()
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{path} cannot be written. Name a file in a folder that you can write to.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(
            f"{path}: this kind of file cannot be written. End its name in {' or '.join(suffixes)}."
        )
    return path


def export(arguments: Namespace) -> None:
    path, out = (
        Path(arguments.circuit),
        output_file(arguments.out, ".json", *PICTURES, *ARRAYS) if arguments.out else None,
    )
    if arguments.store:
        names = {key: getattr(arguments, key) for key in ("study", "task", "model", "run")}
        graph = Graph.from_store(store_of(arguments.store), arguments.circuit, **names)
        graph = (
            graph if out and out.suffix.lower() in PICTURES else replace(graph, scores={})
        )  # short, to edit
    elif arguments.study or arguments.task or arguments.run:
        raise InputError("`--study`, `--task` and `--run` choose among stored circuits. Add `--store`.")
    else:
        graph = Graph.from_file(
            path if path.is_file() else data.files("circuits").get(arguments.circuit, path)
        )
    if out and out.suffix.lower() != ".json":
        if arguments.format != "circuitkit":
            raise InputError("`--format` is for JSON. Remove it, or end `--out` in .json.")
        if out.suffix.lower() in PICTURES:
            graph.draw(out)
        elif graph.directions:
            graph.directions.save(out)
        else:
            raise InputError(
                f"{out.suffix} is for directions, and the circuit has none. End `--out` in .json."
            )
    else:
        model = None if arguments.store else arguments.model
        if not out:
            print(graph.json(arguments.format, model), end="")
            return
        graph.to_json(out, arguments.format, model)
    print(f"Wrote {out}")
