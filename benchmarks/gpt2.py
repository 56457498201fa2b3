"""The workload: GPT-2 small, 64 IOI pairs of 15 tokens, six edge circuits and a node circuit."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.measure import Work, plain_forward
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.graph import Graph
from circuitkit.engine.weights import Weights
from circuitkit.models.quiet import quiet_libraries
from circuitkit.models.resident import resident
from circuitkit.planning.plan import Plan, make_plan
from circuitkit.prompts.example import Example
from circuitkit.study.request import Request
from circuitkit.study.schema import Study, validate

MODEL = "openai-community/gpt2"
FOLDER = Path(__file__).parent / "workload"
SIZES = (64, 162, 324, 649, 1624, 3249)
TOP = [f"top-{size}" for size in SIZES]


def study(**keys: Any) -> dict[str, Any]:
    return {"model": MODEL, "task": str(FOLDER / "prompts.csv"), "circuits": str(FOLDER / "circuits")} | keys


def plan(store: Path, **keys: Any) -> Plan:
    return make_plan(Request("benchmark", validate(Study, study(**keys)), FOLDER, store))


def load(dtype: str = "float32", **keys: Any) -> tuple[Weights, list[Example], dict[str, Circuit]]:
    with TemporaryDirectory() as store:
        planned = plan(Path(store), **keys)
    weights = resident(planned.models[0].located, dtype, "cpu")
    return weights, planned.settings[0].examples, {one.name: one.circuit for one in planned.candidates}


def unit(examples: Sequence[Example]) -> Work:
    from transformers import AutoModelForCausalLM

    with quiet_libraries():
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    return plain_forward(model, [example.clean for example in examples])


def write_circuits(folder: Path, circuits: Sequence[Circuit]) -> None:
    for number, circuit in enumerate(circuits):
        graph = Graph(nodes=circuit.placed_names) if circuit.edges is None else Graph(edges=circuit.edge_names())
        graph.to_json(folder / f"{number}.json")
