"""Studies on the general back end."""

import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from circuitkit import Pipeline
from circuitkit.interventions import INTERVENTIONS
from tests.support.models import gpt2_tokenizer, save_model

EVERYTHING = {
    "circuits": ["circuits", {"discover": "eap-ig", "edges": 30}],
    "interventions": [name for name in INTERVENTIONS if name != "optimal"],
    "n_examples": 6,
    "maps": ["heads", "stream"],
    "attention": True,
}


def test_either_back_end_finds_the_others_results(lab, telling):
    computed, _ = lab.run(**EVERYTHING)
    general, before = {"name": str(lab.model), "backend": "general"}, lab.values()
    assert lab.run(**EVERYTHING, model=general) == (0, computed)
    assert lab.run(**EVERYTHING, model=general, fresh=True) == (computed, 0)
    assert lab.values() == pytest.approx(before, abs=1e-4)
    assert [row["backend"] for row in lab.sql("FROM runs")] == ["fast", "general", "general"]


@pytest.mark.parametrize(("family", "dtype"), [("granite", "float32"), ("smollm3", "bfloat16")])
def test_a_family_that_the_fast_back_end_lacks_needs_no_setting(lab, family, dtype):
    folder = save_model(lab.folder / family, family, tokenizer=gpt2_tokenizer())
    held = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    held.save_pretrained(folder)  # so that its norms and embeddings are rounded in both
    lab.write("circuits/full.json", {"removed": []})
    lab.run(model={"name": family, "dtype": dtype}, interventions=["patching", "zero"])
    assert lab.record["backend"] == "general"
    assert lab.scores()["full", "zero"] == pytest.approx(1, abs=1e-3)
    assert "general" in lab.cli("check", "study.yaml").out

    modules = [type(module) for module in held.modules()]
    pipe = Pipeline(held, "prompts.csv", output_dir="held", tokenizer=gpt2_tokenizer(), quiet=True)
    score = pipe.score("circuits/heads.json")
    assert score.faithfulness == pytest.approx(lab.scores()["heads", "patching"], abs=1e-3)
    assert [type(module) for module in held.modules()] == modules


def test_a_run_on_the_fast_back_end_does_not_import_transformer_lens(lab):
    code = (
        "import sys; from circuitkit import Pipeline; "
        "Pipeline(sys.argv[1], 'prompts.csv', circuit='circuits/heads.json').evaluate(); "
        "sys.exit('transformer_lens' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, lab.model], capture_output=True).returncode == 0
    assert lab.sql("FROM runs")[0]["backend"] == "fast"
