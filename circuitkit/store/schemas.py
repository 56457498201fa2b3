"""The columns of the store's files. A change to those of a file is a new format version."""

import pyarrow as pa

BLOCK = 64  # results are stored, and resumed after a crash, in blocks of this many examples

_TEXT, _INT, _FLOAT = pa.string(), pa.int32(), pa.float64()
_TAGS, _NAMES = pa.map_(_TEXT, _TEXT), pa.list_(_TEXT)
_BASELINES = {"y_clean": _FLOAT, "y_corrupt": _FLOAT}
_PREDICTIONS = {"top_probabilities": pa.list_(pa.float32()), "answer_rank": _INT}

# By subfolder.
TABLES = {
    "results": pa.schema({"key": _TEXT, "block": _INT, "example": _INT, **_BASELINES, "y_circuit": _FLOAT}),
    "baselines": pa.schema({"key": _TEXT, **_BASELINES, "top_tokens": pa.list_(_INT), **_PREDICTIONS}),
    "prompts": pa.schema(
        {
            "prompts": _TEXT,
            "example": _INT,
            **dict.fromkeys(("clean", "corrupt", "correct", "incorrect"), _TEXT),
            "columns": _TAGS,
        }
    ),
    "predictions": pa.schema(
        {"predictions": _TEXT, "example": _INT, **_BASELINES, "top_tokens": _NAMES, **_PREDICTIONS}
    ),
    "attributions": pa.schema({"attributions": _TEXT, "name": _TEXT, "score": _FLOAT}),
    # `drawn` has one text, or under `resample` one for each donor. `key` is that of the example's alone.
    "texts": pa.schema({"texts": _TEXT, "example": _INT, "key": _TEXT, "drawn": _NAMES}),
    "manifests": pa.schema(
        {
            "manifest": _TEXT,
            "ordinal": _INT,
            **dict.fromkeys(("model", "task", "circuit", "intervention", "role", "variant"), _TEXT),
            **dict.fromkeys(("key", "prompts", "metric", "mean_set", "kind", "found"), _TEXT),
            "lower_is_better": pa.bool_(),
            "degenerate_below": _FLOAT,
            **dict.fromkeys(("n_examples", "n_nodes", "n_edges", "n_nodes_listed", "n_edges_listed"), _INT),
            "nodes": _NAMES,
            "edges": _NAMES,
            "tags": _TAGS,
            "content": pa.int64(),  # a hash of the row, by which a later manifest finds it
            # A row with a `source` stands for `span` rows of that manifest, from its ordinal `start`.
            "source": _TEXT,
            "start": _INT,
            "span": _INT,
        }
    ),
}
_NAMED = "model VARCHAR, task VARCHAR, circuit VARCHAR"
# A run's record is JSON; these are DuckDB's types for it.
RUNS = {
    **dict.fromkeys(
        ("run_id", "study", "status", "device", "backend", "host", "manifest", "error", "command"), "VARCHAR"
    ),
    **dict.fromkeys(("started_at", "finished_at", "heartbeat"), "TIMESTAMPTZ"),
    **dict.fromkeys(("computed", "cached", "derived_computed", "derived_cached"), "BIGINT"),
    **dict.fromkeys(("examples_computed", "values_computed", "values_cached", "pid"), "BIGINT"),
    **dict.fromkeys(("versions", "resolved"), "JSON"),
    "models": "STRUCT(model VARCHAR, source VARCHAR, revision VARCHAR, dtype VARCHAR, "
    "process_weights BOOLEAN, prepend_bos BOOLEAN, n_layers INTEGER, n_heads INTEGER)[]",
    "warnings": "VARCHAR[]",
    "failures": f"STRUCT({_NAMED}, intervention VARCHAR, cause VARCHAR)[]",
    "alerts": f"STRUCT(expectation VARCHAR, {_NAMED}, intervention VARCHAR, value DOUBLE)[]",
    "settings": "STRUCT(model VARCHAR, task VARCHAR, metric VARCHAR, prompts VARCHAR, predictions VARCHAR, "
    "n_layers INTEGER, n_heads INTEGER, d_model INTEGER, parallel BOOLEAN, mlps BOOLEAN, "
    "irregular INTEGER[][], all_nodes BIGINT, all_edges BIGINT)[]",
    "scored": f"STRUCT({_NAMED}, attributions VARCHAR)[]",
}
