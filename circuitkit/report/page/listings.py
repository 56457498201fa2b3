"""The tables that only the page has."""

from collections.abc import Iterable

from circuitkit.audit import AUDIT
from circuitkit.report.details import Featured
from circuitkit.report.summary import ViewRow
from circuitkit.report.tables.table import Cell, Table
from circuitkit.report.words import audit, mechanisms
from circuitkit.report.words.numbers import amount, change, number

MOST_UNITS = MOST_CHANGES = 20


def _prompt(text: str | None) -> Cell:
    return Cell(text or "", is_prompt=True)


def of_audit(card: audit.AuditCard) -> Table:
    rows = (
        [
            Cell(audit.title(row), [AUDIT[row["test"]].question] * (row["detail"] is None)),
            Cell(row["outcome"], tone=row["outcome"]),
            Cell(row["note"], [audit.measured(row)]),
        ]
        for row in card.rows
    )
    return Table.of(["test", "outcome", "evidence"], rows)


def of_missed(missed: list[ViewRow]) -> Table:
    """List the prompts on which the model ranks the answer lowest."""
    places = [name for name in ("model", "task") if len({row[name] for row in missed}) > 1]

    def likeliest(row: ViewRow) -> Cell:
        pairs = zip(row["top_tokens"], row["top_probabilities"], strict=True)
        return _prompt(", ".join(f"{token!r} {probability:.0%}" for token, probability in pairs))

    rows = (
        [
            str(row["example"]),
            *map(row.__getitem__, places),
            _prompt(row["clean"]),
            _prompt(row["correct"]),
            f"{row['answer_rank']:,}",
            likeliest(row),
        ]
        for row in missed
    )
    return Table.of(["example", *places, "clean prompt", "answer", "its rank", "likeliest next tokens"], rows)


def of_worst(worst: list[ViewRow]) -> Table:
    """List the examples on which a circuit loses most, each with the one node that would help it most."""
    metric, has_edits = worst[0]["metric"], any(row["mend"] for row in worst)

    def edit(row: ViewRow) -> str:
        if not row["mend"]:
            return ""
        return (
            f"{'with' if row['mend'][0] == '+' else 'without'} {row['mend'][1:]}: {amount(row['y_mended'])}"
        )

    header = [
        "example",
        "clean prompt",
        "corrupt prompt",
        "answer",
        f"model's {metric}",
        f"circuit's {metric}",
    ]
    rows = (
        [
            Cell(str(row["example"])),
            *(_prompt(row[name]) for name in ("clean", "corrupt", "correct")),
            *(Cell(amount(row[name])) for name in ("y_clean", "y_circuit")),
            *[Cell(edit(row))] * has_edits,
        ]
        for row in worst
    )
    return Table.of([*header, *["best single edit"] * has_edits], rows)


def of_replies(replies: list[ViewRow]) -> Table:
    rows = (
        [Cell(str(x["example"])), *(_prompt(x[name]) for name in ("prompt", "clean_text", "text"))]
        for x in replies
    )
    return Table.of(["example", "prompt", "before", "after"], rows)


of_grid = Table.of_grid  # for the template


def of_units(units: list[ViewRow]) -> Table:
    def most_active(row: ViewRow) -> Cell:
        found = zip(row["contexts"], row["tokens"], row["activations"], strict=True)
        first, *others = [f"{before}[{token}] {value:.3g}" for before, token, value in found][:3] or [
            "It is 0 on every token."
        ]
        return Cell(first, others, is_prompt=True)

    rows: Iterable[list[str | Cell]] = (
        [
            Cell(row["unit"], [row["label"]] if row["label"] else []),
            "" if row["score"] is None else f"{row['score']:+.3g}",
            most_active(row),
            _prompt(", ".join(map(repr, row["promotes"]))),
        ]
        for row in units[:MOST_UNITS]
    )
    return Table.of(["name", "score", "largest activations, at the [token]", "tokens that it promotes"], rows)


def of_heads(featured: Featured) -> Table:
    rows = (
        [head["node"], mechanisms.head_line(head, featured.kept_at(head["node"])).replace("`", "")]
        for head in featured.heads
    )
    return Table.of(["node", "on the clean prompts, on average"], rows)


def of_changes(changes: list[ViewRow]) -> Table:
    def side(row: ViewRow, when: str) -> str:
        return f"{number(row[when])} {row[f'outcome_{when}'] or ''}".strip()

    rows = (
        [
            Cell(row["circuit"], [f"{row['model']}, {row['task']}"]),
            row["intervention"],
            f"{row['test']} {row['detail'] or ''}".strip() if row["test"] else row["detail"] or "F",
            side(row, "before"),
            side(row, "after"),
            change(row) if row["kind"] == "changed" else row["kind"],
            row["cause"] or "",
        ]
        for row in changes[:MOST_CHANGES]
    )
    return Table.of(["circuit", "intervention", "number", "before", "after", "change", "what differed"], rows)
