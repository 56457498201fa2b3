"""The page in a real browser, and the tables."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.browser import opened
from tests.support.lab import HEADS
from tests.support.models import pretrained

NAME = "<img src=x onerror=alert(1)> $a_b^{ 50% | *x* \\"
PROMPT = "<script>alert(1)</script> & $x^{"


@pytest.fixture
def visit():
    """Gives the page's text and plots."""

    def visit(path):
        with opened(path) as page:
            drawn = page.locator("figure:has(svg path, svg rect)").evaluate_all(
                "all => all.map((x) => x.dataset.plot)"
            )
            return page.inner_text("article"), " ".join(drawn)

    return visit


@pretrained
def test_the_built_in_study_and_its_page(lab, visit):
    assert lab.cli("run", "ioi").status == 0
    scores = {(row["circuit"], row["intervention"]): row for row in lab.sql("FROM scores")}
    assert len(scores) == 8
    paper = scores["ioi", "mean-positional"]
    assert paper["n_examples"] == 256
    assert paper["y_clean"] == pytest.approx(3.56, abs=0.3)  # Wang et al. 2022, on their own templates
    assert paper["recovered"] == pytest.approx(0.87, abs=0.1)
    assert lab.cli("report", "--html", "report.html").status == 0
    text, _ = visit(lab.folder / "report.html")
    assert text.splitlines()[2] == (
        "On GPT-2 small, the circuit ioi (26 heads at chosen positions, with all 12 MLPs kept) keeps 95% "
        "of the "
        "behaviour on indirect object identification when the rest is replaced by its mean at each "
        "position, 64% "
        "when the rest is patched from the corrupt prompts, and none when the rest is set to zero or "
        "replaced by "
        "its overall mean."
    )
    assert (
        lab.sql("FROM pillars WHERE intervention = 'mean-positional'")[0]["verdict"]
        == "fragile under patching"
    )
    assert all(f"{row['faithfulness']:z.2f} [{row['ci_low']:z.2f}" in text for row in scores.values())
    assert all(
        words in text
        for words in ("256 prompt pairs", "revision 607a30d783df", "for each value of the column group")
    )


def test_every_section_with_names_and_prompts_as_text(lab, visit, telling):
    lab.write("prompts.csv", [row | {s: PROMPT + row[s] for s in ("clean", "corrupt")} for row in telling])
    lab.write(f"odd/{NAME}.json", HEADS)
    lab.write("odd/most.json", {"removed": ["a1.h0"]})
    keys = {"circuits": ["odd", {"discover": "eap", "edges": 90}], "interventions": ["patching", "mean"]}
    lab.run(**keys, n_examples=10)
    lab.run(**keys, controls={"random": 3}, knockouts=True, additions=True, curves=True)
    assert lab.cli("report", "--html", "report.html", "--svg", "plots").status == 0
    text, plots = visit(lab.folder / "report.html")
    assert NAME in text
    assert str(lab.folder.parent) not in (lab.folder / "report.html").read_text()
    assert PROMPT in text
    assert "Since the previous run of study" in text
    files = sorted((lab.folder / "plots").iterdir())
    assert sorted(plots.split()) == sorted(path.stem for path in files)
    for kind in (
        "scores",
        "verdicts",
        "spread",
        "map",
        "knockouts",
        "additions",
        "controls",
        "curve",
        "history",
        "by-side",
        "graph",
    ):
        assert kind in plots
    assert any(NAME[:15] in "".join(ElementTree.parse(path).getroot().itertext()) for path in files)


def test_tables_keep_names_as_text(lab, telling):
    lab.write(f"odd/{NAME}.json", HEADS)
    lab.run(circuits="odd", interventions="zero")
    [score] = lab.sql("FROM scores")
    tokens = MarkdownIt().enable("table").parse(lab.cli("report", "--format", "markdown").out)
    cells = ["".join(part.content for part in token.children) for token in tokens if token.type == "inline"]
    header, row = cells[: cells.index(NAME)], cells[cells.index(NAME) :]
    assert (row[0], row[header.index("F")]) == (NAME, f"{score['faithfulness']:z.2f}")
    latex = lab.cli("report", "--format", "latex").out
    assert r"\$a\_b\textasciicircum{}\{ 50\% \textbar{} {*}x{*} \textbackslash{}\newline" in latex


def test_many_circuits_show_the_best_and_say_so(lab, visit, telling):
    for number in range(60):
        lab.write(
            f"many/{number}.json",
            {"nodes": [f"{bit % 3}.{bit // 3}" for bit in range(6) if number >> bit & 1]},
        )
    lab.run(circuits="many", interventions="patching")
    ranked = [row["circuit"] for row in lab.sql("FROM scores ORDER BY abs(1 - faithfulness)")]
    assert lab.cli("report", "--html", "report.html", "--limit", 10).status == 0
    text, _ = visit(lab.folder / "report.html")
    assert "10 of 60 circuits are shown" in text
    assert f"the circuit {ranked[0]} (" in text.partition("This one comes nearest")[2].splitlines()[0]
    assert "1 of 60" in lab.cli("report", "--circuit", ranked[-1]).out
    assert lab.cli("report", "--circuit", "none").status == 2
