"""What the model predicts, what a circuit lacks, edits, drawings, and figures and tables for a paper."""

import json
import random
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM

from circuitkit import Graph, Report
from circuitkit.circuits.derived import random_edges
from circuitkit.circuits.shape import Shape
from circuitkit.report.figures.canvas import HURTS
from tests.store.test_context import columns, paired
from tests.support.lab import EDGES, HEADS
from tests.support.models import gpt2_tokenizer
from tests.support.statistics import picked

GREEK = (
    "\N{GREEK SMALL LETTER ALPHA}\N{GREEK CAPITAL LETTER OMEGA}\N{GREEK CAPITAL LETTER BETA} é "
    "50%_\N{SNOWMAN}"
)


def test_a_study_with_no_circuits_shows_what_the_model_predicts(lab):
    outcome = lab.cli("run", lab.study(circuits=[]))
    assert (outcome.status, "answer is its top token on 0%" in outcome.out) == (0, True)
    assert "median rank" in outcome.err
    model, rows = (
        AutoModelForCausalLM.from_pretrained(lab.model).requires_grad_(False),
        lab.sql("FROM predictions"),
    )
    for example, row in zip(lab.plan().settings[0].examples, rows, strict=True):
        logits = model(torch.tensor([example.clean])).logits[0, -1]
        assert row["answer_rank"] == pytest.approx(
            1 + logits.argsort(descending=True).tolist().index(example.correct[0]), abs=2
        )
        assert row["top_tokens"] == [gpt2_tokenizer().decode([token]) for token in logits.topk(5).indices]
        assert row["top_probabilities"][0] == pytest.approx(float(logits.softmax(0).max()), rel=1e-4)
    assert "Where the model ranks the answer lowest" in Report(lab.store)._repr_html_()


def test_additions_edits_and_an_earlier_run(lab, telling):
    lab.write("circuits/more.json", {"nodes": [*HEADS["nodes"], "m1"]})
    lab.write("circuits/less.json", {"nodes": HEADS["nodes"][1:]})
    lab.write(
        "circuits/wider.json",
        {"edges": [*EDGES["edges"][:-1], "input->m2", "m0->m2", "a1.h1->m2", "m2->logits"]},
    )
    edits = [
        {"base": "heads", "add": "m1"},
        {"base": "edges", "add": "m2", "name": "e"},
        {"base": "e", "remove": "m2"},
    ]
    lab.run(circuits=["circuits", *edits], interventions="mean", additions=True, knockouts=True)
    first, interval = lab.record["run_id"], ("ci_low", "ci_high")
    added = {
        picked(row, "circuit", "node"): picked(row, "change", *interval) for row in lab.sql("FROM additions")
    }
    edited = {row["circuit"]: picked(row, "difference", *interval) for row in lab.sql("FROM edits")}
    for addition, edit, larger in (
        (("heads", "m1"), "heads-edited", "more"),
        (("edges", "m2"), "e", "wider"),
    ):
        assert added[addition] == pytest.approx(edited[edit], rel=1e-12)  # sums are taken in any order
        assert edited[edit] == paired(lab, larger, addition[0])
    assert lab.scores()["e-edited", "mean"] == lab.scores()["edges", "mean"]
    assert len([names for names in added if names[0] == "heads"]) == 15 - 6 + 1
    found = lab.sql("FROM knockout_examples WHERE circuit = 'heads' AND node = 'a0.h1'")
    assert [row["y_knockout"] for row in found] == list(columns(lab, "less")[2])
    assert "heads-edited: This edit of heads changes F by" in repr(Report(lab.store))

    lab.run(interventions="mean")
    assert lab.sql("FROM additions") == []
    assert len(json.loads(lab.cli("sql", "FROM additions", "--run", first, "--format", "json").out)) == len(
        added
    )
    assert "heads-edited" in lab.cli("report", "--run", first).out
    assert lab.cli("sql", "FROM scores", "--run", "none").status == 2


def test_the_page_leads_with_the_failure_and_names_the_node(lab, telling):
    everything = Shape(3, 4).names(nodes=True)
    lab.write("c.json", {"nodes": [name for name in everything if name != "m0"]})
    lab.run(circuits="c.json", additions=True)
    worst = min(lab.sql("FROM scores"), key=lambda row: row["faithfulness"])["intervention"]
    [summary] = re.findall(
        r'class="intervention" open>\s*<summary>(.*?)</summary>', Report(lab.store)._repr_html_(), re.DOTALL
    )
    assert summary.startswith(f"Under {worst}")
    assert "Putting back one node raises F: m0 by +" in summary


def test_a_discovered_circuit_is_exported_edited_and_drawn(lab, telling):
    found = {"discover": "eap", "edges": 40}
    lab.run(circuits=[found], interventions="patching")
    before, edges = lab.scores(), lab.sql("FROM edges")
    scores = {row["name"]: row["score"] for row in lab.sql("FROM attributions")}
    assert {row["edge"]: row["score"] for row in edges}.items() <= scores.items()
    assert lab.cli("export", "eap-40", "--store", "results", "--out", "mine.json").status == 0
    assert set(json.loads((lab.folder / "mine.json").read_text())) == {"edges", "model", "found_on"}
    assert lab.cli("export", "eap-40", "--store", "study.yaml", "--out", "mine.svg").status == 0
    groups = ElementTree.parse("mine.svg").getroot().iterfind(".//{*}g[@id]")
    drawn = [group[0].get("style") for group in groups if group.get("id").startswith("edge-")]
    assert sum(HURTS in style for style in drawn) == sum(row["score"] < 0 for row in edges)
    assert sum("dasharray" in style for style in drawn) == sum(row["input"] in ("q", "k") for row in edges)
    assert len(drawn) == len(edges)
    assert "Did you mean 'eap-40'" in lab.cli("export", "eap-4", "--store", "results").err
    lab.run(circuits=[found, {"base": "eap-40", "remove": edges[0]["edge"]}], interventions="patching")
    assert lab.sql("FROM edits")[0]["n_examples"] == lab.sql("FROM scores")[0]["n_examples"] < 24
    assert lab.run(circuits="mine.json", interventions="patching", held_out=True) == (0, 1)
    assert [*lab.scores().values()] == [*before.values()]


def test_a_large_circuit_is_drawn_with_its_strongest_edges():
    edges = random_edges(Shape(12, 12), 3000, random.Random(0)).edge_names()
    svg = Graph(
        edges=edges, scores={name: n if n >= 2960 else -n for n, name in enumerate(edges)}
    )._repr_svg_()
    assert "The strongest 40 of 3,000 edges" in svg
    assert (svg.count('id="edge-'), HURTS in svg) == (40, False)


def test_nodes_are_drawn_by_layer_and_position():
    svg = Graph(nodes=["a9.h9@end", "a5.h5@S2", "a9.h6@end", "m0"])._repr_svg_()
    texts = ElementTree.fromstring(svg).iterfind(".//{*}text[@x]")
    at = {text.text: (float(text.get("x")), -float(text.get("y"))) for text in texts}
    assert at["m0"][0] < at["a5.h5"][0] < at["a9.h6"][0] < at["a9.h9"][0]
    assert at["m0"][1] < at["a5.h5"][1] < at["a9.h6"][1] == at["a9.h9"][1]


def test_methods_share_a_plot_and_no_line_joins_two_models(lab, telling, tmp_path):
    models = [str(lab.model), str(shutil.copytree(lab.model, tmp_path / "other"))]
    found = [{"discover": "eap", "edges": [50, 60]}, {"discover": "eap-ig"}]
    lab.run(model=models, circuits=found, interventions="patching", curves=True)
    plots = {panel.name: panel for panel in Report(lab.store)._page.panels}
    assert re.findall(r"(eap[-\w]*): CPR", plots["curves-signed-patching"].svg) == ["eap-50", "eap-ig"]
    over_models = next(panel.svg for name, panel in plots.items() if name.endswith("-models"))
    assert "PolyCollection" not in over_models and "stroke: #0072b2; stroke-width: 1.5" not in over_models


def test_figures_and_tables_for_a_paper(lab, telling):
    lab.write(f"odd/{GREEK}.json", HEADS)
    lab.run(
        circuits=["odd", {"discover": "eap", "nodes": 9, "name": "eap"}],
        interventions=["patching", "zero"],
        controls={"random": 3},
        audit="equivalence",
    )
    files = Report(lab.store, circuits="eap-9", interventions="zero").save_figures("figures")
    assert {path.suffix: path.read_bytes()[1:4] for path in files} == {
        ".svg": b"svg",
        ".pdf": b"PDF",
        ".png": b"PNG",
    }
    assert {path.stem for path in files if not path.stem.startswith("eap-9-")} == {"scores", "verdicts-zero"}
    assert all(
        "eap-9" in "".join(ElementTree.parse(p).getroot().itertext()) for p in files if p.suffix == ".svg"
    )

    assert "random | p | held out" in lab.cli("report", "--format", "markdown").out
    latex = lab.cli("report", "--format", "latex").out
    assert latex.isascii()
    assert all(
        text in latex
        for text in (
            r"$\alpha$$\Omega$B \'{e}",
            r"\centering patching\strut} & \parbox[t]{0.17\linewidth}{\centering zero",
            "on prompts, with the metric logit",
        )
    )
    chosen = lab.cli("report", "--format", "latex", "--columns", "circuit,F,p", "--interventions", "zero").out
    assert (r"circuit & F & p \\" in chosen, "patching" in chosen) == (True, False)
    assert "unknown column" in lab.cli("report", "--format", "latex", "--columns", "colour").err


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_a_latex_table_compiles(lab, telling):
    lab.run(
        circuits=[
            {"path": "circuits/heads.json", "name": "\N{GREEK SMALL LETTER ALPHA} é_1 & 5% #" + "long" * 9}
        ],
        interventions=["patching", "zero", "mean", "mean-positional", "denoising"],
        audit="equivalence",
    )
    latex = lab.cli("report", "--format", "latex").out
    lab.write(
        "paper.tex",
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{latex}\end{{document}}",
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    assert b"Overfull" not in subprocess.run(command, check=True, capture_output=True).stdout
