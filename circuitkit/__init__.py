"""Measure how faithfully a circuit carries a language model's behaviour."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Graph", "InputError", "Pipeline", "Report", "Store", "evaluate_circuit", "evaluate_graph"]

# Before torch loads. By default its idle threads spin for so long that two runs on the same cores take
# six times as long as one.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")

if TYPE_CHECKING:
    from circuitkit.api.config import evaluate_circuit
    from circuitkit.api.graph import Graph
    from circuitkit.api.pipeline import Pipeline
    from circuitkit.errors import InputError
    from circuitkit.evaluation.evaluate import evaluate_graph
    from circuitkit.report.report import Report
    from circuitkit.store.store import Store

# Imported on first use: a cached study must not pay for torch, nor the engine need DuckDB.
_HOMES = {
    "Graph": "api.graph",
    "InputError": "errors",
    "Pipeline": "api.pipeline",
    "Report": "report.report",
    "Store": "store.store",
    "evaluate_circuit": "api.config",
    "evaluate_graph": "evaluation.evaluate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'circuitkit' has no attribute {name!r}")
    return getattr(import_module(f"circuitkit.{_HOMES[name]}"), name)
