"""Each guide, followed as a reader would: its files are saved, and its commands print what it shows."""

import re
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt

from tests.support.lab import ROOT
from tests.support.models import pretrained

NUMBER, LARGE_COUNT = r"[-+]?\d+\.\d+", r"\d{1,3}(?:,\d{3})+|\d{3}\b"


def pieces(text):
    """Words and numbers. A run's id and a table's rules are different every time."""
    text = re.sub(r"\d{8}-\d{6}-[0-9a-f]{6}|\u2500+", "", text)
    return re.findall(rf"{NUMBER}|{LARGE_COUNT}|\w+|\S", text)


def is_same(shown, printed):
    """On another processor, a number may differ in its last digit, or from its fourth on.

    A large count may differ a little too, since a near tie between two edges can fall either way.
    """
    if re.fullmatch(LARGE_COUNT, shown) and re.fullmatch(LARGE_COUNT, printed):
        return int(shown.replace(",", "")) == pytest.approx(int(printed.replace(",", "")), rel=0.02)
    if re.fullmatch(NUMBER, shown) and re.fullmatch(NUMBER, printed):
        last_digit = 10 ** -min(len(shown.partition(".")[2]), 3)
        return abs(float(shown) - float(printed)) <= 1.5 * last_digit
    return shown == printed


def first_missing(shown, printed):
    """Return the first stretch between lines of `...` that is not printed, in its order."""
    left = pieces(printed)
    for stretch in re.split(r"(?m)^\.\.\.$", shown):
        wanted = pieces(stretch)
        starts = range(len(left) - len(wanted) + 1)
        start = next((n for n in starts if all(map(is_same, wanted, left[n:]))), None)
        if start is None:
            return stretch
        left = left[start + len(wanted) :]
    return None


def test_a_wrong_number_word_or_order_is_noticed():
    printed = "F is 0.72 under patching.\nIt is strong."
    assert first_missing("F is 0.73\n...\nstrong", printed) is None
    assert all(first_missing(x, printed) for x in ("F is 0.75", "F is 0.72 under zero", "strong\n...\nF is"))


@pytest.mark.parametrize("guide", sorted((ROOT / "docs/guides").glob("*.md")), ids=lambda path: path.stem)
@pretrained
def test_a_guide_prints_what_it_shows(lab, guide):
    fences = [token for token in MarkdownIt().parse(guide.read_text()) if token.type == "fence"]
    assert any(fence.info == "console" for fence in fences)
    if guide.with_suffix("").is_dir():  # files that the guide has no room to show
        shutil.copytree(guide.with_suffix(""), lab.folder / guide.with_suffix("").relative_to(ROOT))
    for fence in fences:
        if fence.info != "console":
            lab.write(re.search('title="(.*)"', fence.info)[1], fence.content)
            continue
        for command, shown, status in re.findall(
            r"(?m)^\$ circuitkit (.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d))?", fence.content
        ):
            outcome = lab.cli(*shlex.split(command))
            assert outcome.status == int(status or 0), outcome.err
            warnings = [line for line in outcome.err.splitlines() if line.startswith("warning")]
            printed = "\n".join([*warnings[-1:], outcome.out]).replace(f"{lab.folder}/", "")
            assert first_missing(shown, printed) is None, printed
