"""The page in a real browser, and the tables."""

import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from circuitkit import Report
from tests.support.lab import HEADS
from tests.support.models import pretrained

NAME = "<img src=x onerror=alert(1)> $a_b^{ 50% | *x* \\"
PROMPT = "<script>alert(1)</script> & $x^{"


# The figures in which two labels overlap. A slanted label's box is larger than the label.
OVERPRINTED = """[...document.querySelectorAll("figure")].filter((figure) => {
    const isUpright = (text) => !/rotate\\(-(30|45)/.test(text.outerHTML);
    const upright = [...figure.querySelectorAll("text")].filter(isUpright);
    const boxes = upright.map((text) => text.getBoundingClientRect());
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    const overlap = (a, b) => shared(a, b, "left", "right") > 3 && shared(a, b, "top", "bottom") > 4;
    return boxes.some((a, n) => boxes.slice(n + 1).some((b) => overlap(a, b)));
}).map((figure) => figure.dataset.plot)"""
CUT_OFF = """[...document.querySelectorAll("table, table *, :has(> table)")]
    .filter((e) => e.clientWidth)
    .filter((e) => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1)
    .map((e) => e.innerText.slice(0, 60))"""


@contextmanager
def opened(path):
    """It must load nothing and log nothing, and be whole at a phone's and a desktop's width."""
    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=installed, args=["--disable-background-networking"]
        )
        page, events = browser.new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        for width in (380, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(CUT_OFF) == []
        assert page.evaluate(OVERPRINTED) == []
        yield page
        assert events == [path.as_uri()]
        assert page.locator("article script, img").count() == 0


@pytest.fixture
def visit():
    """Gives the page's text and plots."""

    def visit(path):
        with opened(path) as page:
            drawn = page.locator("figure:has(svg path)").evaluate_all("all => all.map((x) => x.dataset.plot)")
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
    headline = "ioi and ioi-all-positions are poor (zero, mean) and fragile under patching (mean-positional)."
    assert headline in text[:200]
    assert (
        lab.sql("FROM pillars WHERE intervention = 'mean-positional'")[0]["verdict"]
        == "fragile under patching"
    )
    assert all(f"{row['faithfulness']:z.2f} [{row['ci_low']:z.2f}" in text for row in scores.values())
    assert all(
        words in text for words in ("256 prompt pairs", "revision 607a30d783df", "within each `group`")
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
    assert f"Nearest to the model: {ranked[0]}," in text
    assert "1 of 60" in lab.cli("report", "--circuit", ranked[-1]).out
    assert lab.cli("report", "--circuit", "none").status == 2


def test_a_reader_explores_a_circuit_and_its_maps(lab, telling):
    lab.write(
        "prompts.csv", [row | {s: "</script>" + row[s] for s in ("clean", "corrupt")} for row in telling]
    )
    lab.write("grouped.json", HEADS | {"groups": {NAME: ["a1.h2", "a1.h3", "a2.h0"]}})
    circuits = [{"discover": "eap", "edges": 120}, "grouped.json"]
    maps = {"maps": ["stream", "heads"], "paths": "logits", "attention": True}
    lab.run(circuits=circuits, interventions=["patching", "denoising"], knockouts=True, n_examples=8, **maps)
    Report(lab.store).save_html(lab.folder / "report.html")
    [knockout] = lab.sql(
        "FROM knockouts WHERE (circuit, node, intervention) = ('grouped', 'a1.h3', 'patching')"
    )
    [(weight, key)] = [
        (row["weight"], row["key"])
        for row in lab.sql(
            "FROM attention WHERE (node, query) = ('a1.h3', 'end') AND key IN ('S1', 'end') "
            "ORDER BY weight DESC LIMIT 1"
        )
    ]
    line = f"from `end`, {weight:.2f} of its attention goes to `{key}`; it writes"
    with opened(lab.folder / "report.html") as page:
        assert line.replace("`", "") in page.inner_text("article")
        for plot in ("stream-by-token", "stream-by-position", "heads-end", "heads-S1", "paths-logits"):
            assert page.locator(f"[data-plot=maps-{plot}] image").count() >= 2
        assert "met" in page.text_content("[data-plot=maps-stream-by-token]")

        of_nodes, of_edges = page.locator(".explorer").all()
        shown = []
        for value in (0, 1, 30, of_edges.locator("[type=range]").get_attribute("max")):
            of_edges.locator("[type=range]").fill(str(value))
            shown.append(of_edges.locator(".edge").count())
        assert shown[:2] == [0, 1] and 1 < shown[2] < shown[3]
        of_edges.locator("[type=range]").fill("0")
        of_edges.locator("[data-node=logits]").click()
        into_logits = lab.sql("FROM edges WHERE circuit = 'eap-120' AND target = 'logits'")
        assert of_edges.locator(".edge").count() == len(into_logits)
        assert into_logits[0]["edge"] in of_edges.locator("aside").inner_text()

        of_nodes.locator("[data-node='a1.h3']").click()
        said = of_nodes.locator("aside").inner_text()
        assert line in said and f"Knockout under patching: F changes by {knockout['change']:+z.3f}" in said
        assert of_nodes.locator(".pattern rect").count() > 30
        n_boxes = of_nodes.locator(".node").count()
        of_nodes.get_by_label(NAME).check()
        assert of_nodes.locator(".node").count() == n_boxes - 2
        assert f"{NAME} (3)" in of_nodes.locator(".circuit").text_content()
