"""A report's page in a real browser."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

OPEN_ALL = "document.querySelectorAll('details').forEach((part) => (part.open = true))"
# The figures in which two labels overlap. A slanted label's box is larger than the label.
OVERPRINTED = """[...document.querySelectorAll("figure")].filter((figure) => {
    const isUpright = (text) => !/rotate\\(-(30|45)/.test(text.outerHTML);
    const upright = [...figure.querySelectorAll("text")].filter(isUpright);
    const boxes = upright.map((text) => text.getBoundingClientRect());
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    const overlap = (a, b) => shared(a, b, "left", "right") > 3 && shared(a, b, "top", "bottom") > 4;
    return boxes.some((a, n) => boxes.slice(n + 1).some((b) => overlap(a, b)));
}).map((figure) => figure.dataset.plot)"""
CUT_OFF = """[...document.querySelectorAll("table, table *, :has(> table), .plot")]
    .filter((e) => e.clientWidth)
    .filter((e) => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1)
    .map((e) => e.textContent.slice(0, 60))"""


@contextmanager
def opened(path, all_parts=True):
    """It must load nothing and log nothing, and be whole at a phone's and a desktop's width."""
    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=installed, args=["--disable-background-networking"]
        )
        page, events = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        if all_parts:
            page.evaluate(OPEN_ALL)
        for width in (380, 900, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(CUT_OFF) == []
        assert page.evaluate(OVERPRINTED) == []
        yield page
        assert events == [path.as_uri()]
        assert page.locator("article script, img").count() == 0
