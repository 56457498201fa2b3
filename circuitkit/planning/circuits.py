"""Finding a study's circuit files, and selecting circuits from scored graphs."""

import glob
from collections.abc import Iterator
from pathlib import Path

from circuitkit import data
from circuitkit.circuits.formats import READERS
from circuitkit.circuits.graph import Graph
from circuitkit.errors import InputError, choices, shown
from circuitkit.planning.tasks import Warn
from circuitkit.study.request import Request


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


def pick_name(base: str, kind: str, amount: float) -> str:
    return f"{base}-{amount}" if kind in ("edges", "nodes") else f"{base}-{kind}-{amount:g}"


def select(graph: Graph, kind: str, amount: float, greedy: bool) -> Graph:
    if kind == "sparsity":
        return graph.sparsify(amount)
    if kind == "threshold":
        return graph.threshold(amount)
    if graph.scores and graph.scores_edges != (kind == "edges"):
        other = "edges" if graph.scores_edges else "nodes"
        raise InputError(f"this graph scores {other}. Select with `{other}`, not `{kind}`.")
    return graph.greedy(int(amount)) if greedy else graph.top_n(int(amount))


# The shares of a scored graph's edges at which a curve is evaluated, in thousandths.
CURVE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


def curve_points(graph: Graph) -> Iterator[tuple[str, float, list[str]]]:
    """Each point's ranking, share and names."""
    for ranking in ("signed", "absolute"):
        ranked = graph.ranked(absolute=ranking == "absolute")
        for share in CURVE:
            yield ranking, share / 1000, ranked[: len(ranked) * share // 1000]
