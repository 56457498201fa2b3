"""The tables that both the terminal and the page have. A grid of models and tasks is one table."""

from collections.abc import Iterator, Sequence

from circuitkit.interventions import ABLATIONS, in_order
from circuitkit.report.summary import Names, ScoredCircuit, Setting, Summary, ViewRow
from circuitkit.report.tables import scores
from circuitkit.report.tables.table import Cell, Table
from circuitkit.report.words import effects, judgements, names
from circuitkit.report.words.numbers import (
    amount,
    change_amount,
    counted,
    faithfulness,
    has_f,
    interval,
    number,
    shown_f,
    shown_interval,
)

MOST_PAIRED = 6  # circuits whose verdicts are listed one by one
ACROSS_MODELS = (
    "Each row is a circuit's F on one model, less its F on the study's first model. The difference is "
    "paired: "
    "both are taken on the prompts that the two models share."
)


def _varying(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Return those of study, model and task that differ among these rows."""
    return [name for n, name in enumerate(Names._fields[:3]) if len({row[n] for row in rows}) > 1]


def of_scores(summary: Summary) -> Table:
    """Return a row for each circuit, with a column for each intervention."""
    varying, rows = _varying([entry.names for entry in summary.entries]), []
    with_counts = len({x["n_examples"] for x in summary.scores}) > 1
    for entry in summary.entries:
        places = [Cell(getattr(entry.names, name)) for name in varying]
        cells = (_score(entry, name, with_counts) for name in summary.interventions_with_f)
        rows.append([Cell(entry.names.circuit, [names.short_size(entry)]), *places, *cells])
    copied = scores.grid(summary, [])
    return Table(["circuit", *varying, *summary.interventions_with_f], rows, copied)


def scores_title(summary: Summary) -> str:
    counts = {score["n_examples"] for score in summary.scores}
    title = "Faithfulness" if summary.interventions_with_f else effects.title(summary)
    return f"{title}, over {counted(counts.pop(), 'example')}" if len(counts) == 1 else title


def of_effects(summary: Summary) -> Table:
    """Return a row for each score that is read by its change, or has a side effect."""
    pairs = effects.shown(summary)
    columns = {
        "circuit": [entry.label for entry, _ in pairs],
        "intervention": [score["intervention"] for _, score in pairs],
        "metric": [f"{amount(score['y_clean'])} to {amount(score['y_circuit'])}" for _, score in pairs],
        "change": [change_amount(score) for _, score in pairs],
        "random": [effects.beside_random(*pair) for pair in pairs],
        "side effect": [effects.side_effect(entry, score["intervention"]) for entry, score in pairs],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return Table.of(columns, zip(*columns.values(), strict=True))


def _score(entry: ScoredCircuit, intervention: str, with_count: bool) -> Cell:
    if (score := entry.scores.get(intervention)) is None:
        return Cell("missing")
    below = [judgements.band(score), *_beside(entry, score)]
    below += [counted(score["n_examples"], "example")] * with_count
    tone = score["band"] or "unjudged" * bool(judgements.why_unjudged(score))
    return Cell(f"{shown_f(score)} {shown_interval(score)}".strip(), below, tone)


def _beside(entry: ScoredCircuit, score: ViewRow) -> Iterator[str]:
    """Yield the other numbers that F is read beside."""
    if score["interchange_accuracy"] is not None and score["level"] == "direction":
        yield f"interchange accuracy {number(score['interchange_accuracy'])}"
    if not has_f(score):
        if score["change"] is not None:
            yield f"{score['metric']} changes by {change_amount(score)}"
        if random := effects.beside_random(entry, score):
            yield f"random circuits by {random}"
        if score["n_flipped"]:
            yield f"flips {score['n_flipped']:,} of {counted(score['n_examples'], 'answer')}"
        return
    if judgements.empty_matters(score):
        yield f"keeping nothing {number(score['empty_score'])}"
    if judgements.background_matters(score):
        yield f"background alone {number(score['background_score'])}"
    if (control := entry.controls.get(score["intervention"])) and control["p_value"] is not None:
        yield f"random {number(control['random_mean'])}, p = {control['p_value']:.2g}"
    if area := entry.areas.get(score["intervention"]):
        yield f"CPR {number(area['cpr'])}, CMD {number(area['cmd'])}"


def of_verdicts(summary: Summary) -> tuple[Table, str] | None:
    """Return each pair of scores with its verdict or, of many circuits, the counts; and the table's key."""
    if summary.n_circuits > MOST_PAIRED:
        counts = {(row["intervention"], row["verdict"]): row["n"] for row in summary.verdict_counts}
        given = [name for name in judgements.VERDICTS if any(name in pair for pair in counts)]
        rows = [
            [
                f"patching and {name}",
                *(counted(counts.get((name, verdict), 0), "circuit") for verdict in given),
            ]
            for name in in_order(name for name, _ in counts)
        ]
        key = judgements.verdict_key(summary.verdict_counts)
        return (Table.of(["pair", *given], rows), key) if rows else None
    pairs = [
        (entry, entry.verdicts[name])
        for entry in summary.entries
        for name in ABLATIONS
        if judgements.verdict(entry, name)
    ]
    rows = [
        [
            entry.label,
            row["intervention"],
            faithfulness(row["patching_score"]),
            faithfulness(row["ablation_score"]),
            f"{row['n_ablation']:,}",
            judgements.verdict(entry, row["intervention"]),
        ]
        for entry, row in pairs
    ]
    header = ["circuit", "ablation", "F patched", "F ablated", "examples", "verdict"]
    return (Table.of(header, rows), judgements.verdict_key(row for _, row in pairs)) if rows else None


def of_models(summary: Summary) -> Table:
    header = [
        "circuit",
        "task",
        "intervention",
        "model",
        "less",
        "difference in F",
        "95% interval",
        "examples",
    ]
    rows = (
        [
            *(row[name] for name in ("circuit_a", "task", "intervention", "model_a", "model_b")),
            row["note"] or f"{row['difference']:+z.2f}",
            interval(row),
            f"{row['n_examples']:,}",
        ]
        for row in summary.across_models
    )
    return Table.of(header, rows)


def of_performance(summary: Summary) -> Table:
    """Say how each whole model does on each task."""
    header = ["model", "task", "metric", "clean", "corrupt", "answer on top", "its median rank", "examples"]
    rows = (
        (
            *(row[name] for name in ("model", "task", "metric")),
            *(amount(row[side], 3) for side in ("y_clean", "y_corrupt")),
            "" if row["top_1"] is None else f"{row['top_1']:.0%}",
            "" if row["median_rank"] is None else f"{row['median_rank']:g}",
            f"{row['n_examples']:,}",
        )
        for row in summary.performance
    )
    return Table.of(header, dict.fromkeys(rows))


def of_rerouting(summary: Summary, setting: Setting) -> Table | None:
    rows = [
        [
            entry.label,
            name,
            f"{row['rerouted']:.0%}",
            f"{row['rerouted_a_layer']:.0%}",
            str(row["n_examples"]),
        ]
        for entry in summary.entries
        if entry.names[:3] == setting
        for name, row in entry.rerouting.items()
    ]
    header = [
        "circuit",
        "intervention",
        "tokens rerouted in some layer",
        "in the mean layer",
        "examples sampled",
    ]
    return Table.of(header, rows) if rows else None
