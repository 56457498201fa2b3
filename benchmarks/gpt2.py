"""The workload: GPT-2 small, 64 IOI pairs of 15 tokens, six edge circuits and a node circuit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.measure import Work, other_process, plain_forward
from benchmarks.quiet import quiet_libraries
from circuitkit.api.graph import Graph
from circuitkit.backends.fast.weights import Weights
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.score_table import scores_in
from circuitkit.engine.attribution import part_scores
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.load import load as load_fast
from circuitkit.prompts.example import Example
from circuitkit.sections import validate
from circuitkit.study.plan import Plan
from circuitkit.study.planning import make_plan
from circuitkit.study.request import Request
from circuitkit.study.schema import Study

MODEL = "openai-community/gpt2"
FOLDER = Path(__file__).parent / "workload"
SIZES = (64, 162, 324, 649, 1624, 3249)
TOP = [f"top-{size}" for size in SIZES]


def study(**keys: Any) -> dict[str, Any]:
    return {"model": MODEL, "task": str(FOLDER / "prompts.csv"), "circuits": str(FOLDER / "circuits")} | keys


def plan(store: Path, **keys: Any) -> Plan:
    return make_plan(Request("benchmark", validate(Study, study(**keys)), FOLDER, str(store)))


def load(dtype: str = "float32", **keys: Any) -> tuple[Weights, list[Example], dict[str, Circuit]]:
    with TemporaryDirectory() as store:
        planned = plan(Path(store), **keys)
    weights = load_fast(planned.models[0].located, dtype, torch.device("cpu"))
    return weights, planned.settings[0].examples, {one.name: one.circuit for one in planned.candidates}


@contextmanager
def unit(examples: Sequence[Example]) -> Iterator[Work]:
    """One plain forward. Its model lives in another process, which keeps it out of this one's memory."""
    prompts = tuple(example.clean for example in examples)
    with other_process() as process:
        process.submit(_forward, prompts).result()
        yield lambda: process.submit(_forward, prompts).result()


def _forward(prompts: tuple[tuple[int, ...], ...]) -> None:
    plain_forward(hugging_face_model(), prompts)()


@cache
def hugging_face_model() -> Any:
    from transformers import AutoModelForCausalLM

    with quiet_libraries():
        return AutoModelForCausalLM.from_pretrained(MODEL).eval()


def scored_graph(weights: Weights, examples: Sequence[Example]) -> Graph:
    """By EAP-IG with 5 steps, as the workload's circuits were found."""
    catalog = Catalog(weights.shape, "edge")
    scores = part_scores(weights, examples, logit_diff, [0.2, 0.4, 0.6, 0.8, 1.0], catalog).mean(0)
    return Graph(scores=scores_in(catalog, scores.numpy()))


def write_circuits(folder: Path, circuits: Sequence[Circuit]) -> str:
    for number, circuit in enumerate(circuits):
        graph = (
            Graph(nodes=circuit.placed_names) if circuit.edges is None else Graph(edges=circuit.edge_names())
        )
        graph.to_json(folder / f"{number:05}.json")
    return str(folder)


def write_prompts(path: Path, times: int) -> str:
    """The workload's pairs, `times` over, each time with another first word so that none repeats."""
    words = ("When", "After", "While", "Once", "As", "Because", "Since", "Before", "Although", "If")
    header, _, rows = (FOLDER / "prompts.csv").read_text().partition("\n")
    path.write_text("".join([f"{header}\n", *(rows.replace("When", words[i]) for i in range(times))]))
    return str(path)
