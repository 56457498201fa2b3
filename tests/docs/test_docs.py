"""The examples in the README and the docs run as written."""

import json
import re

import nbformat
import pytest
from markdown_it import MarkdownIt
from nbclient import NotebookClient

from circuitkit import Graph, Store
from circuitkit.backends.fast.compile import compile_all
from circuitkit.circuits.positions import END, EVERYWHERE
from circuitkit.sections import validate
from circuitkit.study import schema
from circuitkit.study.yaml_text import parse_yaml
from tests.support.lab import EDGES, HEADS, ROOT, query
from tests.support.models import pretrained, tiny

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    tokens = MarkdownIt().parse((ROOT / page).read_text())
    found = [token.content for token in tokens if token.type == "fence" and token.info == language]
    assert found
    return found


def run_python(page):
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    return names


@pretrained
def test_the_readme_walk_through(lab):
    assert "circuitkit init my-study" in (ROOT / "README.md").read_text()
    assert lab.cli("init", "my-study").status == 0
    report = run_python("README.md")["report"]
    [score] = query(lab.folder / "results", "FROM scores WHERE intervention = 'patching'")
    assert report.patching_score == pytest.approx(score["faithfulness"])
    # It reached its target of 0.8 on other rows, so the held-out interval must come up to that.
    assert score["faithfulness"] > 0.7
    assert score["ci_high"] >= 0.8
    assert "scored on other examples" in (lab.folder / "report.html").read_text()


def test_the_designs_circuit_compiles_as_it_says():
    weights = tiny("gpt2")[1]
    edges = json.loads(blocks("docs/design.md", "json")[0].replace("a9.h9", "a2.h1"))["edges"]
    [program] = compile_all(weights, [Graph(edges=edges).fit(weights.shape, weights.d_model)])
    mlp, attention = program.steps
    assert [(one.inputs.where, one.inputs.slots.tolist()) for one in mlp.computed] == [(EVERYWHERE, [0, 1])]
    assert [(read.sums.where, read.sums.slots.tolist()) for read in attention.reads] == [(EVERYWHERE, [0, 2])]
    assert [(write.heads.where, write.slots) for write in attention.writes] == [(END, slice(3, 4))]
    assert program.output.slots.tolist() == [0, 2, 3]


@pretrained
def test_the_python_page(lab):
    names = run_python("docs/reference/python.md")
    assert names["report"].ablation_score == names["pipe"].report.ablation_score
    assert names["values"].shape == (1,)


@pretrained
def test_the_notebook(lab):
    notebook = nbformat.read(ROOT / "docs/guides/walkthrough.ipynb", 4)
    NotebookClient(notebook, timeout=600).execute()
    assert not re.search(r"circuitkit\.\w|\._", "".join(cell.source for cell in notebook.cells))
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/svg+xml" in data for data in shown)
    assert any("Putting back one node raises F" in data.get("text/html", "") for data in shown)
    [(run_id,)] = (
        Store(lab.store).sql("SELECT DISTINCT run_id FROM history WHERE circuit = 'edited'").fetchall()
    )
    [(least,)] = (
        Store(lab.store).sql("SELECT ci_low FROM edits WHERE intervention = 'mean'", run_id=run_id).fetchall()
    )
    assert least > 0
    assert {row["n_examples"] for row in lab.sql("FROM history")} == {11}
    assert not any("differ in token length" in str(row["warnings"]) for row in lab.sql("FROM runs"))
    assert len(lab.sql("FROM audit WHERE detail IS NULL AND score IS NOT NULL")) == 4


def check_recipes(
    lab, pivot, by_template, compared, furthest, controls, needed, one_prompt, curve, moved, runs
):
    """Each recipe's answer is worked out again from the plain views, in Python."""
    scores, prompts = lab.scores(), {row["example"]: row for row in lab.sql("FROM prompts")}
    patched = lab.sql("FROM examples WHERE intervention = 'patching'")
    assert {(row["circuit"], name): row[name] for row in pivot for name in ("patching", "zero")} == {
        key: round(score, 2) for key, score in scores.items()
    }
    assert sum(row["n_examples"] for row in by_template) == len(patched)
    for row in (row for row in by_template if row["circuit"] == "ioi"):
        own = [x for x in patched if x["circuit"] == "ioi"]
        own = [x for x in own if dict(prompts[x["example"]]["columns"])["template"] == row["value"]]
        gaps = [sum(x[side] - x["y_corrupt"] for x in own) for side in ("y_circuit", "y_clean")]
        assert row["faithfulness"] == pytest.approx(gaps[0] / gaps[1])
    assert {row["intervention"]: row["difference"] for row in compared} == pytest.approx(
        {name: scores["ioi", name] - scores["ioi-all-positions", name] for name in ("patching", "zero")}
    )
    errors = [[abs(row["y_clean"] - row["y_circuit"]) for row in rows] for rows in (furthest, patched)]
    assert errors[0] == sorted(errors[1], reverse=True)[:5]
    assert {(row["circuit"], row["intervention"]): row["faithfulness"] for row in controls} == scores
    assert [row["p_value"] for row in controls] == sorted(row["p_value"] for row in controls)

    of_nodes = "WHERE intervention = 'patching' AND node <> 'complement' ORDER BY change"
    worst = {row["circuit"]: row["change"] for row in reversed(lab.sql(f"FROM knockouts {of_nodes}"))}
    assert {row["circuit"]: row["change"] for row in needed} == worst
    in_parks = [
        x for x in lab.sql(f"FROM knockout_examples {of_nodes}") if "park" in prompts[x["example"]]["clean"]
    ]
    assert len(in_parks) > 3
    assert [row["change"] for row in one_prompt] == [row["change"] for row in in_parks[:3]]
    points = lab.sql("FROM curves WHERE intervention = 'patching' AND ranking = 'absolute'")
    assert [row["n_edges"] for row in curve] == [
        min(x["n_edges"] for x in points if x["faithfulness"] >= 0.8)
    ]
    assert [row["moved_by"] for row in moved] == [0] * len(scores)
    assert [(row["status"], row["computed"], row["cached"]) for row in runs] == [
        ("finished", 6, 0),
        ("finished", 0, 6),
    ]


def test_the_sql_recipes_and_views(lab, monkeypatch):
    lab.write("named/ioi.json", HEADS)
    lab.write("named/ioi-all-positions.json", EDGES)
    study = {"circuits": ["named", {"discover": "eap", "edges": 20}], "interventions": ["patching", "zero"]}
    lab.run(**study)
    lab.run(**study, controls={"random": 3}, knockouts=True, curves=True)
    check_recipes(lab, *map(lab.sql, blocks("docs/reference/sql.md", "sql")))

    rows = re.findall(
        r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs/reference/sql.md").read_text(), re.MULTILINE
    )
    store = Store(lab.store)
    assert dict(rows).keys() == {name for (name,) in store.sql("SHOW TABLES").fetchall() if name[0] != "_"}
    for view, text in rows:
        assert set(re.findall(r"`(\w+)`", text)) - {"scores"} <= set(store.sql(f"FROM {view}").columns)

    monkeypatch.chdir(lab.store)
    assert run_python("docs/reference/store.md")["duckdb"].sql("FROM scores").shape[0] == 6


@pytest.mark.parametrize(
    "page",
    [
        "studies",
        "circuits",
        "discovery",
        "../published",
        "audit",
        "expectations",
        "mechanisms",
        "fine",
        "texts",
        "attribution-graphs",
        "../models",
    ],
)
def test_study_examples_are_valid(page):
    for text in blocks(f"docs/reference/{page}.md", "yaml"):
        assert validate(schema.Study, {"model": "gpt2", "task": "ioi"} | parse_yaml(text)).circuits


def test_every_study_key_is_documented():
    code = " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in PAGES)))
    for section in (
        schema.Study,
        schema.ModelEntry,
        schema.TaskEntry,
        schema.CircuitEntry,
        schema.MeanSet,
        schema.Split,
        schema.Expectation,
    ):
        assert section.model_fields.keys() <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub("[?,]", "", heading.lower()).replace(" ", "-") for heading in headings]
