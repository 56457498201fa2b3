"""Real models on both back ends, against values from a separate float64 implementation."""

import pytest

from circuitkit.interventions import USUAL
from tests.support.lab import REFERENCE, ROOT, read_csv
from tests.support.models import GPT2, pretrained

MODELS = {
    "gpt2": (GPT2, 2e-3),
    "pythia": ("EleutherAI/pythia-70m", 5e-2),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", 2e-3),
}


@pytest.fixture(params=["fast", "general"])
def backend(request):
    return request.param


@pytest.mark.parametrize("folder", MODELS)
@pretrained
def test_every_reference_value(lab, folder, backend):
    (name, tolerance), source = MODELS[folder], REFERENCE / folder
    model = {"name": name, "backend": backend}
    common = {"model": model, "task": str(source / "prompts.csv"), "circuits": str(source / "circuits")}
    cases = {
        "": {"mean": {"align": "start"}},
        "/corrupt/template": {
            "interventions": "mean-positional",
            "mean": {"over": "corrupt", "group_by": "template", "align": "start"},
        },
        "/unprocessed": {"interventions": "zero", "model": model | {"process_weights": False}},
    }
    ours = {}
    for suffix, keys in cases.items():
        lab.run(**common | keys)
        assert (lab.record["status"], lab.record["backend"]) == ("finished", backend)
        for row in lab.sql("FROM examples"):
            ours[row["circuit"], row["intervention"] + suffix, row["example"]] = row["y_circuit"]
            ours |= {("", side, row["example"]): row[f"y_{side}"] for side in ("clean", "corrupt")}
    rows = read_csv(source / "expected.csv")
    expected = {(row["circuit"], row["case"], int(row["example"])): float(row["logit_diff"]) for row in rows}
    assert len(expected) >= 160
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=tolerance)


@pretrained
def test_the_benchmark_values_that_peers_give(lab, backend):
    workload = ROOT / "benchmarks/workload"
    task, circuits = str(workload / "prompts.csv"), str(workload / "circuits/top-*.json")
    lab.run(model={"name": GPT2, "backend": backend}, task=task, circuits=circuits, interventions="patching")
    expected = {64: -0.4036, 162: -0.3859, 324: 0.4956, 649: 1.9016, 1624: 2.7563, 3249: 3.2289}
    ours = {int(row["circuit"][4:]): row["y_circuit"] for row in lab.sql("FROM scores")}
    assert ours == pytest.approx(expected, abs=2e-4)


@pretrained
def test_the_mechanisms_reference_values(lab, backend):
    source, interventions = REFERENCE / "mechanism", ["denoising", "noising", "resample"]
    lab.run(
        model={"name": GPT2, "backend": backend},
        circuits=str(source / "circuits"),
        interventions=interventions,
        maps="stream",
        attention=True,
    )
    views = {
        "expected": ("SELECT circuit, intervention, example, y_circuit FROM examples", 40),
        "attention": ("SELECT node, query, key, weight FROM attention", 24),
        "direct_effects": ("SELECT node, effect FROM direct_effects", 4),
        "maps": ("SELECT node, position, y FROM maps WHERE intervention = 'denoising'", 6),
    }
    for name, (query, count) in views.items():
        ours, expected = (
            {tuple(map(str, names)): float(value) for *names, value in map(dict.values, rows)}
            for rows in (lab.sql(query), read_csv(source / f"{name}.csv"))
        )
        assert len(expected) == count
        assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=2e-3)


@pretrained
def test_the_reference_values_of_placed_edges_neurons_and_features(lab, backend):
    source, interventions = REFERENCE / "fine", [*USUAL, "resample"]
    lab.run(
        model={"name": GPT2, "backend": backend},
        circuits=str(source / "circuits"),
        interventions=interventions,
        mean={"align": "start"},
    )
    ours, expected = (
        {tuple(map(str, names)): float(value) for *names, value in map(dict.values, rows)}
        for rows in (
            lab.sql("SELECT circuit, intervention, example, y_circuit FROM examples"),
            read_csv(source / "expected.csv"),
        )
    )
    assert len(expected) == 120
    assert ours == pytest.approx(expected, abs=2e-3)


@pretrained
def test_positional_means_count_from_the_end(lab, backend):
    source = REFERENCE / "gpt2"
    lab.run(
        model={"name": GPT2, "backend": backend},
        circuits=str(source / "circuits/nodes.json"),
        interventions="mean-positional",
    )
    expected = [float(row["logit_diff"]) for row in read_csv(source / "from-the-end.csv")]
    assert len(expected) == 8
    assert lab.values() == pytest.approx(expected, abs=2e-3)
