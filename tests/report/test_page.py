"""A reader at the page: with a pointer and a keyboard, on a phone, in the dark, and in print."""

import csv
import io
import re
from xml.etree import ElementTree

import pytest

from circuitkit import Report
from tests.report.test_report import NAME
from tests.support.browser import OPEN_ALL, opened
from tests.support.lab import HEADS, Lab

pytestmark = pytest.mark.xdist_group("page")

# The edges of a drawing that pass through a box at neither of their ends.
CROSSING = """(root) => [...root.querySelectorAll(".edge")].filter((edge) => {
    const path = edge.querySelector("path"), ends = [edge.dataset.from, edge.dataset.to];
    const boxes = [...root.querySelectorAll(".node")].filter((node) => !ends.includes(node.dataset.box))
        .map((node) => node.querySelector("rect").getBBox());
    const length = path.getTotalLength();
    const points = Array.from({ length: 40 }, (_, step) => path.getPointAtLength((length * step) / 39));
    return points.some(({ x, y }) =>
        boxes.some((box) => x > box.x && x < box.x + box.width && y > box.y && y < box.y + box.height));
}).map((edge) => edge.textContent)"""
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll("figure text")].filter((text) => text.getCTM())
    .map((text) => [parseFloat(getComputedStyle(text).fontSize), text.getCTM()])
    .map(([size, { a, b }]) => size * Math.hypot(a, b)))"""


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model, telling_rows):
    lab = Lab(tmp_path_factory.mktemp("page"), tiny_model)
    rows = [
        row | {side: "</script>" + row[side] for side in ("clean", "corrupt")} for row in telling_rows[:24]
    ]
    lab.write("prompts.csv", rows)
    lab.write("grouped.json", HEADS | {"groups": {NAME: ["a1.h2", "a1.h3", "a2.h0"]}})
    found = [{"discover": "eap", "edges": 120}, {"discover": "eap", "level": "neuron", "nodes": 5}]
    maps = {"maps": ["stream", "heads"], "paths": "logits", "attention": True}
    lab.run(
        circuits=[*found, "grouped.json"],
        interventions=["patching", "denoising"],
        knockouts=True,
        n_examples=8,
        **maps,
    )
    Report(lab.store).save_html(lab.folder / "report.html")
    return lab


@pytest.fixture(scope="module")
def browser_page(study):
    with opened(study.folder / "report.html") as page:
        yield page


@pytest.fixture
def page(browser_page):
    """It is as a reader first finds it, whatever the last test did."""
    browser_page.emulate_media(media="screen", color_scheme="light")
    browser_page.set_viewport_size({"width": 1200, "height": 800})
    browser_page.evaluate("document.querySelectorAll('form').forEach((form) => form.reset())")
    browser_page.evaluate(OPEN_ALL)
    return browser_page


def explorer_of(page, circuit):
    return page.locator(f"section:has(> h2:text-is('The circuit {circuit}')) .explorer")


def test_the_contents_lead_to_each_part_and_long_parts_start_closed(study, page):
    links = page.locator("nav a")
    assert links.all_inner_texts() == page.locator("h2").all_inner_texts()
    links.last.press("Enter")
    assert page.evaluate("document.activeElement.querySelector('h2').textContent") == "Methods"
    html = (study.folder / "report.html").read_text()
    assert html.count("<details") > 5 * len(re.findall("<details[^>]* open", html))


def test_the_page_says_which_examples_and_units(study, page):
    text = page.inner_text("article")
    [(first, last)] = [
        row.values()
        for row in study.sql("SELECT min(example), max(example) FROM examples WHERE circuit = 'eap-120'")
    ]
    assert re.search(
        rf"scores of eap-120 [^.]*are over 8 examples \((among )?numbers {first} to {last}\)", text
    )
    assert "These maps are over 8 examples (numbers 0 to 7)" in text
    assert (
        "An edge's score is an estimate of how much worse the logit difference"
        in explorer_of(page, "eap-120").inner_text()
    )
    assert "An edge's score is the share of the behaviour" in explorer_of(page, "grouped").inner_text()


def test_no_edge_crosses_a_box_and_thinning_hides_loose_boxes(page):
    explorer, counts = explorer_of(page, "eap-120"), []
    for fold in ("each layer's heads", "nothing"):
        explorer.get_by_label("Fold").select_option(label=fold)
        for count in explorer.locator("[name=edges] option").all_inner_texts():
            explorer.get_by_label("Edges drawn").select_option(count)
            assert explorer.evaluate(CROSSING) == []
            ends = explorer.locator(".edge").evaluate_all(
                "all => all.flatMap((x) => [x.dataset.from, x.dataset.to])"
            )
            assert len(set(ends)) == explorer.locator(".node").count()
            counts.append((len(ends) // 2, int(count)))
    assert [drawn for drawn, _ in counts[-3:]] == [asked for _, asked in counts[-3:]]
    assert explorer.locator(".edge polygon").count() == counts[-1][0]
    assert "into a head's query" in explorer.locator(".key").text_content()


def test_a_node_shows_all_of_its_inputs_and_outputs(study, page):
    explorer, edges = explorer_of(page, "eap-120"), study.sql("FROM edges WHERE circuit = 'eap-120'")
    explorer.get_by_label("Edges drawn").select_option("10")
    drawn = explorer.locator(".node").evaluate_all("all => all.map((x) => x.dataset.node)")
    hidden = next(row["source"] for row in edges if row["source"] not in drawn)
    for node in (hidden, "m1"):
        explorer.get_by_label("Find a node").fill(node.upper())
        own = [[row["edge"] for row in edges if row[end] == node] for end in ("target", "source")]
        assert [x.locator("button").all_inner_texts() for x in explorer.locator("aside ul").all()] == own
    explorer.get_by_label("Find a node").fill("a1.")
    assert explorer.locator("aside button").all_inner_texts() == sorted(
        {x["source"] for x in edges if "a1." in x["source"]}
    )
    explorer.get_by_role("button", name="Reset").click()
    explorer.get_by_text("Choose a box").wait_for()
    assert (explorer.locator(".edge").count(), explorer.get_by_label("Find a node").input_value()) == (40, "")


def test_a_head_has_its_measurements_and_a_group_folds(study, page):
    explorer = explorer_of(page, "grouped")
    [knockout] = study.sql(
        "FROM knockouts WHERE (circuit, node, intervention) = ('grouped', 'a1.h3', 'patching')"
    )
    [top] = study.sql(
        "FROM attention WHERE (node, query) = ('a1.h3', 'end') AND key IN ('S1', 'end') ORDER BY weight "
        "DESC LIMIT 1"
    )
    explorer.locator("[data-node='a1.h3']").click()
    said = explorer.locator("aside").inner_text()
    assert f"From end, {top['weight']:.0%} of its attention goes to {top['key']}." in said
    assert f"Under patching, removing it changes F by {knockout['change']:+z.3f}" in said
    assert explorer.locator("aside svg image").count()
    n_boxes = explorer.locator(".node").count()
    explorer.get_by_label("Fold").select_option(label="the circuit's groups")
    assert explorer.locator(".node").count() == n_boxes - 2
    assert explorer.locator(".node[aria-pressed=true]").get_attribute("data-node") == f"{NAME} (3)"


def test_a_circuit_of_neurons_shows_them(study, page):
    [row] = study.sql("FROM circuits WHERE level = 'neuron'")
    drawn = (
        explorer_of(page, row["circuit"])
        .locator(".node")
        .evaluate_all("all => all.map((x) => x.dataset.node)")
    )
    assert len(neurons := {name for name in row["nodes"] if ".n" in name}) == 5
    assert neurons <= set(drawn)
    assert "keeps no MLP" not in page.inner_text("article")


def test_the_explorer_works_by_keyboard_and_lets_go(page):
    explorer, focus = explorer_of(page, "eap-120"), page.locator(":focus")
    explorer.get_by_role("button", name="Reset").focus()
    for _ in range(3):  # a browser may stop at the area that scrolls
        page.keyboard.press("Tab")
    node = focus.get_attribute("data-node")
    page.keyboard.press("Space")
    assert explorer.locator("aside h3").inner_text() == focus.get_attribute("data-node") == node
    page.keyboard.press("Escape")
    assert explorer.locator("aside h3").count() == 0
    explorer.locator(".node").last.press("Tab")
    assert focus.inner_text() == "Save as SVG"


def test_a_heat_map_gives_values_and_intervals_and_shares_its_scale(study, page):
    figure = page.locator("[data-plot=maps-heads-end-noising]")
    [cell] = study.sql("FROM maps WHERE (node, position, intervention) = ('a2.h1', 'end', 'noising')")
    expected = (
        f"a2.h1 at end: noising destroys {cell['effect']:z.1%} of the behaviour [{1 - cell['ci_high']:z.1%}, "
    )
    figure.scroll_into_view_if_needed()
    area = figure.locator("[id=cells]").bounding_box()
    page.mouse.move(area["x"] + area["width"] * 1.5 / 4, area["y"] + area["height"] * 0.5 / 3)
    assert figure.locator("output").inner_text().startswith(expected)
    figure.locator(".plot").press("ArrowDown")
    assert figure.locator("output").inner_text().startswith("a1.h1 at end")
    bars = page.locator("[data-plot^=maps-heads] [id=axes_2]").all_text_contents()
    assert len(bars) >= 4
    assert len({tuple(re.findall(r"\S*\d\.\d+", bar)) for bar in bars}) == 1
    assert "met" in page.text_content("[data-plot=maps-stream-by-token-denoising]")


def test_figures_are_saved_and_tables_copied(study, page):
    assert page.locator("figure").count() == page.locator("figure [data-save]").count()
    assert 2 * page.locator("table").count() == page.locator("[data-copy]").count()
    for name in ("scores", "eap-120-graph"):
        with page.expect_download() as saving:
            page.locator(f"[data-plot={name}] [data-save]").click()
        svg = saving.value.path().read_text()
        assert (saving.value.suggested_filename, "var(" in svg) == (f"{name}.svg", False)
        assert {"patching", "logits"} & {*ElementTree.fromstring(svg).itertext()}

    def copied(form):
        page.locator(".scores").get_by_role("button", name=f"Copy as {form}").click()
        return page.evaluate("navigator.clipboard.readText()")

    rows = list(csv.DictReader(io.StringIO(copied("CSV"))))
    shown = {(row["circuit"], row["intervention"]): float(row["F"]) for row in rows}
    assert shown == pytest.approx(study.scores(), abs=0.0051)
    assert copied("LaTeX").count(r"\\") == len(rows) + 1


def test_on_a_phone_text_is_legible_and_a_wide_drawing_says_so(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate(SMALLEST_TEXT) >= 8.9
    explorer = explorer_of(page, "eap-120")
    explorer.get_by_text("wider than the page").wait_for()
    explorer.get_by_label("Shrink to fit").check()
    assert explorer.locator(".view svg").bounding_box()["width"] <= 390


def test_a_dark_theme_reaches_the_figures(page):
    def brightness(selector, property):
        colour = page.locator(selector).first.evaluate(f"(x) => getComputedStyle(x).{property}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765

    page.emulate_media(color_scheme="dark")
    assert max(brightness("article", "backgroundColor"), brightness(".plot [id=patch_1] path", "fill")) < 0.15
    assert (
        min(brightness("h1", "color"), brightness(".plot text", "fill"), brightness(".node text", "fill"))
        > 0.6
    )


def test_in_print_every_part_is_open_and_nothing_floats(page):
    page.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = false))")
    page.emulate_media(media="print", color_scheme="dark")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert all(
        page.locator("figure, table, .methods").evaluate_all("all => all.map((x) => x.checkVisibility())")
    )
    floating = (
        "all => all.filter((x) => x.checkVisibility() && getComputedStyle(x).position === 'sticky').length"
    )
    assert page.locator("article *").evaluate_all(floating) == 0
    assert (
        page.locator("article").evaluate("(x) => getComputedStyle(x).backgroundColor") == "rgb(255, 255, 255)"
    )
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("details[open]").count() == 0
