"""A study's circuits that need no discovery: files, graphs from Python, and edits."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from circuitkit import data
from circuitkit.circuits.edits import edited
from circuitkit.circuits.formats import READERS, read_graph
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.units import with_transcoders
from circuitkit.discovery.options import pick_name
from circuitkit.errors import InputError, at, choices, printable, shown
from circuitkit.study.notes import Notes
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, Study
from circuitkit.study.tasks import Warn
from circuitkit.study.wanted import Candidate, fit


class GivenCircuit(NamedTuple):
    """A circuit that comes from a file, or from Python."""

    name: str
    origin: str
    graph: Graph
    avoids: frozenset[str]  # the marks of the pairs that it is not to be scored on


def given_graphs(request: Request, notes: Notes) -> Iterator[GivenCircuit]:
    seen = set()
    for entry in request.study.circuits:
        if entry.path is None:
            continue
        paths = [Path(entry.path)]
        if entry.path not in request.graphs:
            paths = []
            with notes.attempt(entry.path):
                paths = find_files(request, entry.path, notes.warn)
        if entry.name and len(paths) > 1:
            raise InputError(
                f"`name: {entry.name}` is for one file, and {entry.path} has {len(paths)}. Remove it."
            )
        options = entry.model_dump_json(exclude={"path"}), entry.reading
        for path in paths:
            if (path, options) in seen:  # two globs may overlap
                continue
            seen.add((path, options))
            base = entry.name or path.stem + "-greedy" * entry.greedy
            with notes.attempt(base):
                if printable(path.name) != path.name:
                    raise InputError(f"{path}: the file's name is not UTF-8. Rename it.")
                graph = request.graphs.get(entry.path) or read_for(entry, path, request.folder)
                for doubt in graph.traced.doubts if graph.traced else ():
                    notes.warn(f"{path}: {doubt}")
                with at(path):
                    graph = entry.with_background(graph)
                    picked = {pick_name(base, *pick): entry.select(graph, *pick) for pick in entry.picks}
                for name, circuit in (picked or {base: graph}).items():
                    yield GivenCircuit(
                        name, str(path), circuit, graph.found_on if entry.held_out else frozenset()
                    )


def read_for(entry: CircuitEntry, path: Path, folder: Path) -> Graph:
    """Read one of an entry's files, with the transcoders that the entry gives it, which start at `folder`."""
    graph = read_graph(path, entry.reading)
    if not entry.transcoders:
        return graph
    given = with_transcoders(graph.dictionaries, entry.transcoders)
    return replace(graph, dictionaries={site: one.starting_at(folder) for site, one in given.items()})


def with_edits(study: Study, notes: Notes, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each edit is scored on its base's rows."""
    known = list(candidates)
    for entry in (entry for entry in study.circuits if entry.base):
        for base in [candidate for candidate in known if candidate.name == entry.base]:
            card, name = base.setting.model.card, entry.edit_name
            with notes.attempt(name, base.setting), at(f"the edit `{name}` of `{base.name}`"):
                graph = edited(base.graph, card.shape, card.d_model, entry.remove, entry.add)
                known.append(replace(fit(base.setting, name, graph), base=base.name))
    return known


def one_graph(request: Request, name: str, warn: Warn) -> Graph:
    """Read a graph from Python, a file or a built-in name."""
    if name in request.graphs:
        return request.graphs[name]
    path, *others = find_files(request, name, warn)
    if others:
        raise InputError(f"it matches {1 + len(others)} files. Name one.")
    return read_graph(path)


def find_files(request: Request, text: str, warn: Warn) -> list[Path]:
    """Find the files of a built-in name, a file, a folder or a glob."""
    built_in, path = data.files("circuits"), request.path(text)
    if (name := text.casefold().replace("_", "-")) in built_in:
        if path.is_dir() and any(file.suffix.lower() in READERS for file in path.iterdir()):
            raise InputError(
                f"`{text}` is both a built-in circuit and the folder {path}. Write `./{text}` for the "
                "folder, or rename the folder to use the built-in circuit."
            )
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
