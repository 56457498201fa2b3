"""The columns of the store's files. A change here is a new format version."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from circuitkit.files import atomic

_TEXT, _INT, _FLOAT = pa.string(), pa.int32(), pa.float64()

BASELINES = pa.schema({"example": _INT, "y_clean": _FLOAT, "y_corrupt": _FLOAT})
RESULTS = pa.schema([("key", _TEXT), ("block", _INT), *BASELINES, ("y_circuit", _FLOAT)])
PROMPTS = pa.schema(
    {
        "prompts": _TEXT,
        "example": _INT,
        **dict.fromkeys(("clean", "corrupt", "correct", "incorrect"), _TEXT),
        "columns": pa.map_(_TEXT, _TEXT),
    }
)
MANIFESTS = pa.schema(
    {
        "manifest": _TEXT,
        "position": _INT,
        **dict.fromkeys(("model", "task", "circuit", "intervention", "role", "variant"), _TEXT),
        "share": _FLOAT,
        **dict.fromkeys(("key", "prompts", "metric", "mean_set", "kind", "found"), _TEXT),
        "lower_is_better": pa.bool_(),
        "degenerate_below": _FLOAT,
        **dict.fromkeys(("n_examples", "n_nodes", "n_edges", "n_nodes_listed", "n_edges_listed"), _INT),
        "nodes": pa.list_(_TEXT),
    }
)
# A run's record is JSON; these are DuckDB's types for it.
RUNS = {
    **dict.fromkeys(("run_id", "study", "status", "device", "host", "manifest", "error"), "VARCHAR"),
    **dict.fromkeys(("started_at", "finished_at", "heartbeat"), "TIMESTAMPTZ"),
    **dict.fromkeys(("computed", "cached", "derived_computed", "derived_cached", "pid"), "BIGINT"),
    **dict.fromkeys(("versions", "resolved"), "JSON"),
    "models": "STRUCT(model VARCHAR, source VARCHAR, revision VARCHAR, dtype VARCHAR, "
    "process_weights BOOLEAN, prepend_bos BOOLEAN, n_layers INTEGER, n_heads INTEGER)[]",
    "warnings": "VARCHAR[]",
    "failures": "STRUCT(model VARCHAR, task VARCHAR, circuit VARCHAR, intervention VARCHAR, cause VARCHAR)[]",
}


def write_table(path: Path, table: Any, footer: dict[str, str] | None = None) -> None:
    with (
        atomic(path) as temporary,
        parquet.ParquetWriter(temporary, table.schema, store_schema=False) as writer,
    ):
        writer.write_table(table, row_group_size=122_880)
        writer.add_key_value_metadata(footer or {})
