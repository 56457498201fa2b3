"""What a reader asks of an attribution graph: its errors, other prompts, random rivals and supernodes."""

from collections.abc import Iterator
from typing import NamedTuple

from circuitkit.interventions import DENOISING, INTERVENTIONS, in_order, is_splice
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow
from circuitkit.report.words import names
from circuitkit.report.words.numbers import (
    amount,
    change_amount,
    counted,
    interval,
    is_shown_f,
    listed,
    number,
    shown_f,
    shown_interval,
)
from circuitkit.store.score_facts import CircuitFacts

MOST_LABELS = 8


class Part(NamedTuple):
    text: str
    grid: list[list[str]] = []  # a table that follows the text, with its header first


def sections(summary: Summary) -> Iterator[tuple[str, list[Part]]]:
    """Yield a title and the parts for each graph. What several sizes of one graph share is said once."""
    said: list[tuple[object, Part]] = []
    for entry in summary.entries:
        if not (facts := CircuitFacts.from_tags(entry.main["tags"])).traced:
            continue
        parts = [_read(facts), _labels(entry, facts), _scores(entry), _supernodes(entry), _influence(entry)]
        new = [part for part in parts if part and (entry.names[:3], part) not in said]
        said += [(entry.names[:3], part) for part in new]
        if new:
            yield f"{entry.label}: the attribution graph in the real model", new


def _read(facts: CircuitFacts) -> Part:
    assert facts.traced
    counts = listed(counted(n, kind) for kind, n in facts.traced["counts"].items())
    absent = " That prompt is not among these examples." * (not facts.own_examples)
    return Part(
        f'The file has {counts}, for the prompt "{facts.traced["prompt"]}".{absent} The embeddings, the '
        "first token and every head are left live, and attention is not frozen."
    )


def _labels(entry: ScoredCircuit, facts: CircuitFacts) -> Part | None:
    labels = [f'{name} is "{label}"' for name, label in (facts.labels or {}).items() if name in entry.claimed]
    more = " The view `units` has more." * (len(labels) > MOST_LABELS)
    return Part(f"By the graph's labels, {listed(labels[:MOST_LABELS])}.{more}") if labels else None


def _has_only_own_prompt(entry: ScoredCircuit) -> bool:
    return all(row["is_own"] for row in entry.traced["beyond_prompt"])


def _scores(entry: ScoredCircuit) -> Part | None:
    if not (kept := [name for name in entry.scores if not is_splice(name)]):
        return None
    by_f = all(is_shown_f(entry.scores[name]) for name in kept)

    def cell(row: ViewRow | None) -> str:
        if not row:
            return "none"
        return f"{shown_f(row)} {shown_interval(row)}".strip() if by_f else change_amount(row)

    def of_random(name: str) -> str:
        row = entry.controls.get(name)
        if not row or row["p_value"] is None or row["by_change"] == by_f:
            return "none"
        mean = number(row["random_mean"]) if by_f else amount(row["random_change"], signed=True)
        return f"{mean}, p = {row['p_value']:.2g}"

    grid = [["", *kept], ["as it is", *(cell(entry.scores[name]) for name in kept)]]
    for variant, title in (("with", "with every error"), ("without", "with no error")):
        rows = {row["intervention"]: row for row in entry.traced["errors"] if row["variant"] == variant}
        grid.append([title, *(cell(rows.get(name)) for name in kept)])
    for is_own in (True, False):
        if rows := {x["intervention"]: x for x in entry.traced["beyond_prompt"] if x["is_own"] == is_own}:
            others = counted(max(row["n_examples"] for row in rows.values()), "other prompt")
            grid.append([f"on {'its own prompt' if is_own else others}", *(cell(rows.get(x)) for x in kept)])
    if set(random := list(map(of_random, kept))) != {"none"}:
        grid.append(["random active features", *random])
    what = "F" if by_f else f"the change in {names.metric(entry.main['metric'])} from the whole model's"
    alone = _has_only_own_prompt(entry)
    return Part(
        f"This is {what} when only the graph's features and errors are kept. An error is the part of an "
        "MLP's "
        "output that its transcoder misses. Random rivals keep the graph's errors, and as many features that "
        f"fire at the same places.{' Add prompts to see whether it holds beyond its own.' * alone}",
        grid,
    )


def _supernodes(entry: ScoredCircuit) -> Part | None:
    if not (rows := {(row["supernode"], row["intervention"]): row for row in entry.traced["supernodes"]}):
        return None
    interventions = in_order(name for _, name in rows)
    grid = [["supernode", "nodes", *interventions]]
    for label, nodes in {label: row["nodes"] for (label, _), row in rows.items()}.items():
        changes = (
            change_amount(rows[label, name]) if (label, name) in rows else "none" for name in interventions
        )
        grid.append([label, f"{len(nodes):,}", *changes])
    hint = " To steer them too, add `{steer: [-1, 1]}` to the interventions."
    return Part(
        f"This is the change in {names.metric(entry.main['metric'])} when one supernode alone is replaced or "
        "steered, and the rest of the model is live."
        + " Under denoising it is the change from the corrupt run." * (DENOISING.name in interventions)
        + hint * (not any(INTERVENTIONS[name].steers for name in interventions)),
        grid,
    )


def _influence(entry: ScoredCircuit) -> Part | None:
    if not (rows := entry.traced["influence_correlations"]):
        return None
    is_one = _has_only_own_prompt(entry)
    found = [
        f"{number(row['correlation'])} {interval(row)}".strip()
        + (" on its own prompt" if row["is_own"] else " over all the prompts")
        for row in rows
        if row["is_own"] or not is_one
    ]
    n_nodes, n_scored = rows[0]["n_nodes"], rows[0]["n_scored"]
    tried = (
        f"{n_nodes} of its {n_scored:,} nodes, from the strongest to the weakest,"
        if n_nodes < n_scored
        else ""
    )
    return Part(
        f"Each of {tried or 'its ' + counted(n_nodes, 'node')} was replaced alone, "
        f"{names.under(rows[0]['intervention'])}. The rank correlation of the graph's influence with the "
        f"size of the change is {listed(found)}. At 1, the graph would rank its nodes as the real model does."
    )
