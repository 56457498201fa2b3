"""A store of made-up values, for measuring and testing the views with no model."""

from pathlib import Path
from typing import Any

import numpy
import pyarrow

from circuitkit.store import schemas
from circuitkit.store.folder import Folder
from circuitkit.store.manifests import write_manifest
from circuitkit.store.records import Record, new_run_id, read_records, scored_runs
from circuitkit.store.results import write_results
from circuitkit.store.schemas import BLOCK

ROWS_PER_FILE = 64_000  # what a run's largest task writes for one block


def write_store(root: Path, results: list[dict[str, Any]], clean: Any, corrupt: Any, circuit: Any) -> str:
    """Add a run, and return its id.

    `results` are rows of a manifest, with defaults for the rest. Each array is [result, example]; rows past
    its end have no values.
    """
    folder, n = Folder(str(root)), circuit.shape[1]
    folder.create()
    usual: dict[str, object] = {
        "model": "none",
        "task": "none",
        "intervention": "patching",
        "role": "circuit",
    }
    usual |= {"lower_is_better": False, "degenerate_below": 1e-6, "n_examples": n}
    rows = [{**usual, "key": f"{i:032x}", "circuit": f"c{i}", **row} for i, row in enumerate(results)]
    keys, step = [row["key"] for row in rows[: len(circuit)]], max(1, ROWS_PER_FILE // n)
    for start in range(0, len(keys), step):
        some = keys[start : start + step]
        example = numpy.tile(numpy.arange(n, dtype="int32"), len(some))
        values = (
            numpy.broadcast_to(y, circuit.shape)[start : start + step] for y in (clean, corrupt, circuit)
        )
        columns = [numpy.repeat(some, n), example // BLOCK, example, *(y.ravel() for y in values)]
        blocks = {key: set(range(-(-n // BLOCK))) for key in some}
        write_results(folder, pyarrow.table(columns, schema=schemas.TABLES["results"]), blocks)
    last = next((run["manifest"] for run in reversed(scored_runs(read_records(folder)))), None)
    manifest = write_manifest(folder, rows, last, lambda ordinal: {})
    Record(folder, run_id := new_run_id(), study="synthetic", manifest=manifest).end("finished")
    return run_id
