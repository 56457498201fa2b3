"""The table of scores, as Markdown or LaTeX. Names stay text in both."""

import re

from circuitkit.report import words
from circuitkit.report.summary import Summary

HEADER = ("circuit", "size", "intervention", "n", "F", "95% interval", "band", "verdict")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def cells(summary: Summary) -> list[tuple[str, ...]]:
    return [
        (
            *(entry.label, words.size(score), name, str(score["n_examples"]), words.faithfulness(score)),
            *(words.interval(score), words.band(score), words.verdict(entry.verdicts.get(name))),
        )
        for entry in summary.entries
        for name, score in entry.scores.items()
    ]


def _notes(summary: Summary) -> list[str]:
    failed = f"{words.counted(len(summary.failures), 'failure')}: see the view `failures`."
    return list(filter(None, [words.UNCERTAIN, words.shortened(summary), failed if summary.failures else ""]))


def markdown(summary: Summary) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#:@])", r"\\\1", " ".join(cell.splitlines()))

    lines = [HEADER, ("---",) * len(HEADER), *(map(text, row) for row in cells(summary))]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", " ".join(_notes(summary)), ""])


def latex(summary: Summary) -> str:
    def line(row: tuple[str, ...]) -> str:
        texts = [" ".join(cell.splitlines()).translate(_LATEX) for cell in row]
        texts[4:6] = [text.replace("-", "$-$") for text in texts[4:6]]
        return " & ".join(texts) + r" \\"

    body = [line(HEADER), r"\midrule", *map(line, cells(summary))]
    comments = [f"% {note}" for note in (r"Needs \usepackage{booktabs}.", *_notes(summary))]
    return "\n".join(
        [*comments, r"\begin{tabular}{lllrrlll}", r"\toprule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )
