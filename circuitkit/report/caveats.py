"""What a reader must know of how the scores were taken: which rows, which tokens, and which MLPs."""

from collections.abc import Iterable, Iterator, Sequence

from circuitkit.report import words
from circuitkit.report.summary import ScoredCircuit, ViewRow
from circuitkit.store.score_facts import CircuitFacts, Coverage

MOST_NAMED = 3


def caveats(entries: Sequence[ScoredCircuit]) -> list[str]:
    """Return each sentence once. It begins with the circuits that it holds for, unless that is all of
    them.
    """
    labels: dict[str, list[str]] = {}
    for entry in entries:
        for sentence in dict.fromkeys([*of_rows(entry.scores.values()), *_of_mlps(entry.scores.values())]):
            labels.setdefault(sentence, []).append(entry.label)
    return [
        sentence if len(some) == len(entries) else f"{_named(some)}: {sentence}"
        for sentence, some in labels.items()
    ]


def _named(labels: list[str]) -> str:
    others = [f"{len(labels) - MOST_NAMED:,} more"] * (len(labels) > MOST_NAMED)
    return words.listed([*labels[:MOST_NAMED], *others])


def of_rows(scores: Iterable[ViewRow]) -> Iterator[str]:
    """A sentence may come once for each score that it holds for."""
    for score in scores:
        n, coverage = score["n_examples"], Coverage.from_tags(score["tags"])
        n_unequal, n_seen = coverage.n_unequal_left_out, coverage.n_seen_left_out
        if n_aligned := score["n_aligned"]:
            yield (
                f"{n_aligned:,} of the {n:,} pairs differ in token length, and are aligned: their shared "
                "start token by token, and the rest from the end."
            )
        if n_unequal:
            yield (
                f"Under {score['intervention']}, {n_unequal:,} of {n + n_unequal:,} pairs are left out, "
                "since they differ in token length."
            )
        if n_others := (score["n_left_out"] or 0) - n_unequal:
            yield _left_out(n + n_unequal + n_others, n_seen, n_others - n_seen)
        if n_first_token := score["n_first_token"]:
            yield (
                f"{n_first_token:,} of the {n:,} examples have an answer of several tokens, of which only "
                "the first is scored."
            )
        if score["n_distinct"] < n:
            distinct = words.counted(score["n_distinct"], "distinct example")
            yield f"Some rows are repeated, so intervals rest on {distinct} among the {n:,}."


def _left_out(n_rows: int, n_seen: int, n_others: int) -> str:
    parts = [f"{n_seen:,} because the circuit was found on them"] * bool(n_seen)
    parts += [f"{n_others:,} by the study's limit on examples or its split"] * bool(n_others)
    return f"Of the task's {n_rows:,} rows, the scores leave out {words.listed(parts)}."


def _of_mlps(scores: Iterable[ViewRow]) -> Iterator[str]:
    for mlps in (CircuitFacts.from_tags(score["tags"]).mlps for score in scores):
        if mlps == "assumed":
            yield (
                "The circuit's file lists only heads, so every MLP is kept as background (to replace them, "
                "set background: [])."
            )
        elif mlps == "none":
            yield "The circuit keeps no MLP, so every MLP is replaced (to keep them, set background: m*)."
