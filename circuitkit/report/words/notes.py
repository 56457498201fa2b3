"""What a reader must know beside the scores: how they were taken, and what they do not say by themselves."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from circuitkit.interventions import DENOISING, is_splice
from circuitkit.report.summary import (
    ExampleSet,
    ScoredCircuit,
    Summary,
    ViewRow,
    is_read_by_change,
    setting_of,
)
from circuitkit.report.words import findings, judgements, names, screening
from circuitkit.report.words.numbers import change, counted, listed, number, some_of
from circuitkit.statistics import MODERATE
from circuitkit.store.score_facts import CircuitFacts, Coverage

MOST_NAMED, MOST_NODES = 3, 40
NEAR_ZERO, OVERSHOOTS = 0.2, 1.05
NOTABLE = 0.02  # a change in F worth a sentence


def of_circuits(summary: Summary) -> list[str]:
    """Return the notes that go under the table of scores."""
    leading = {entry.names for entry in findings.leading(summary)}

    def say(entry: ScoredCircuit) -> Iterator[str]:
        yield found(entry)
        if entry.names in leading:
            yield from (_contents(entry), *_beside_empty(entry), *_controls(entry))
        yield from (edit(entry), *_unjudged(entry), *remarks(entry))

    return [*screening.sentences(summary), *_by_circuit(summary.entries, say), *caveats(summary.entries)]


def caveats(entries: Sequence[ScoredCircuit]) -> list[str]:
    """Say which rows, tokens and MLPs the scores rest on. This must go wherever the scores go."""
    return _by_circuit(entries, lambda x: [*_of_rows(x.scores.values()), *_of_mlps(x.scores.values())])


def _by_circuit(entries: Sequence[ScoredCircuit], say: Callable[[ScoredCircuit], Iterable[str]]) -> list[str]:
    """Give each sentence once. It begins with the circuits that it holds for, unless that is all of them."""
    labels: dict[str, list[str]] = {}
    for entry in entries:
        for sentence in dict.fromkeys(filter(None, say(entry))):
            labels.setdefault(sentence, []).append(entry.label)
    paragraphs: dict[str, list[str]] = {}
    for sentence, some in labels.items():
        paragraphs.setdefault(f"{some_of(some, MOST_NAMED)}:" * (len(some) < len(entries)), []).append(
            sentence
        )
    return [" ".join([named, *sentences]).strip() for named, sentences in paragraphs.items()]


def example_sets(summary: Summary) -> list[str]:
    """Say which examples each number is over, for each model and task on which they are not all the same."""
    sentences = []
    for row in summary.performance:
        uses: dict[ExampleSet, list[str]] = {ExampleSet.of(row): ["the whole model's figures"]}
        for entry in summary.entries:
            if entry.names[:3] == setting_of(row) and entry.examples:
                uses.setdefault(entry.examples, []).append(f"the scores of {entry.names.circuit}")
        for what, rows in summary.other_examples.get(setting_of(row), {}).items():
            uses.setdefault(rows, []).append(what)
        if len(uses) > 1:
            where = f" for {row['model']} on {row['task']}" * (len(summary.performance) > 1)
            each = (f"{some_of(some, MOST_NAMED)} are over {names.examples(x)}." for x, some in uses.items())
            sentences.append(
                " ".join([f"Not all numbers{where} are over the same examples.", *map(names.opening, each)])
            )
    return list(dict.fromkeys(sentences))


def found(entry: ScoredCircuit) -> str:
    text = entry.main["found"]
    return f"The circuit was {text.replace(', scored on', ', and is scored on')}." if text else ""


def _contents(entry: ScoredCircuit) -> str:
    """List what a circuit has, if the study discovered it and the reader has therefore not seen it."""
    return (
        f"Its nodes are {listed(entry.claimed)}."
        if entry.method and 0 < len(entry.claimed) <= MOST_NODES
        else ""
    )


def edit(entry: ScoredCircuit) -> str:
    if not entry.edits:
        return ""
    differences = (f"{change(row, 'difference')} {names.under(name)}" for name, row in entry.edits.items())
    what = names.metric(entry.main["metric"]) if entry.main["status"] == "unpaired" else "F"
    return f"This edit of {next(iter(entry.edits.values()))['base']} changes {what} by {listed(differences)}."


def _unjudged(entry: ScoredCircuit) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, score in entry.scores.items():
        if not is_read_by_change(score) and (reason := judgements.why_unjudged(score)):
            by_reason.setdefault(reason, []).append(name)
    for reason, some in by_reason.items():
        where = f" {names.under(*some, word='or')}" * (len(some) < len(entry.scores))
        yield f"The circuit is not judged{where}, because {reason}."


def _beside_empty(entry: ScoredCircuit) -> Iterator[str]:
    for name, score in entry.scores.items():
        if judgements.empty_matters(score) and (share := score["above_empty"]) is not None:
            gain = (
                f"closes {share:z.0%} of the gap from there to 1"
                if share > 0
                else "closes none of the gap to 1"
            )
            yield (
                f"{names.opening(names.under(name))}, keeping nothing scores "
                f"{number(score['empty_score'])}. This circuit {gain}."
            )


def _controls(entry: ScoredCircuit) -> Iterator[str]:
    if weak := [
        name for name, row in entry.controls.items() if row["p_value"] is not None and row["at_empty"]
    ]:
        floor = (
            "the empty circuit"
            if entry.controls[weak[0]]["background_score"] is None
            else "the background alone"
        )
        where = names.opening(names.under(*weak))
        yield f"{where}, random circuits do no better than {floor}, so beating them shows little."


def responsible(knockouts: list[ViewRow], additions: list[ViewRow]) -> str:
    """Return the nodes whose return or removal surely raises F, and by most."""
    sentences = []
    for verb, rows in (("Putting back", additions), ("Removing", knockouts)):
        clear = (r for r in rows if r["ci_low"] > 0 and r["change"] >= NOTABLE and r["node"] != "complement")
        if best := sorted(clear, key=lambda row: -row["change"])[:3]:
            gains = listed(f"{row['node']} by {change(row)}" for row in best)
            sentences.append(f"{verb} one node raises F: {gains}.")
    if not sentences and any(math.isfinite(row["ci_low"]) for row in additions):
        return f"No single node surely raises F by {NOTABLE} when it is put back."
    return " ".join(sentences)


def remarks(entry: ScoredCircuit) -> list[str]:
    said = (say(entry) for say in (_restores_but_fails, _overshoots, _beside_avoided, _dictionaries))
    return list(filter(None, said))


def _overshoots(entry: ScoredCircuit) -> str:
    over = [name for name, score in entry.scores.items() if score["band"] and score["ci_low"] > OVERSHOOTS]
    if not over:
        return ""
    return (
        f"{names.opening(names.under(*over))}, the circuit overshoots the model. An F above 1 "
        "is no "
        "more faithful: the circuit leaves out parts that work against the behaviour, or exploits the "
        "replacements."
    )


def _dictionaries(entry: ScoredCircuit) -> str:
    if not (entry.dictionaries and entry.error_nodes):
        return ""
    fits = entry.dictionaries
    if is_range := len(fits) > MOST_NAMED and all(row["explained"] is not None for row in fits):
        fits = [extreme(fits, key=lambda row: row["explained"]) for extreme in (min, max)]
    shares = [
        ("none" if row["explained"] is None else f"{row['explained']:z.0%}") + f" at {row['site']}"
        for row in fits
    ]
    explained = f"from {listed(shares, 'to')}" if is_range else listed(shares)
    scores = (
        f"{names.opening(names.under(name))}, F is {number(row['with_errors'])} with every error node kept, "
        "and "
        f"{number(row['without_errors'])} with none."
        for name, row in entry.error_nodes.items()
        if not entry.traced  # an attribution graph has a table of them
    )
    return (
        f"Of the variance on these prompts, the circuit's dictionaries explain {explained}. What a "
        f"dictionary leaves unexplained is its error node. {' '.join(scores)}"
    ).strip()


def _beside_avoided(entry: ScoredCircuit) -> str:
    if not entry.alternatives:
        return ""
    first, kind = next(iter(entry.alternatives.values())), entry.main["kind"]
    scores = (
        f"{number(row['faithfulness'])} against {number(row['avoided_score'])} {names.under(name)} "
        f"(a difference of {change(row, 'difference')})"
        for name, row in entry.alternatives.items()
    )
    return (
        f"This circuit was trained to avoid {first['avoided']}. Of its {first['size']:,} {kind}, "
        f"{first['n_shared']:,} are among that circuit's {first['avoided_size']:,} (an intersection over "
        "union "
        f"of {number(first['iou'])}). On the same examples, F is {listed(scores)}."
    )


def _restores_but_fails(entry: ScoredCircuit) -> str:
    """Say what it means that a circuit does next to nothing by itself, and restores much of the behaviour."""
    scores = {name: score["faithfulness"] for name, score in entry.scores.items() if score["meaningful"]}
    failing = [name for name, value in scores.items() if not is_splice(name) and value < NEAR_ZERO]
    if not failing or scores.get(DENOISING.name, 0) < MODERATE:
        return ""
    return (
        f"The circuit scores less than {NEAR_ZERO} {names.under(*failing)}, yet denoising it "
        "restores "
        f"{scores[DENOISING.name]:.0%} of the behaviour. So its outputs carry what tells the prompts "
        "apart, but it is not a whole circuit: it needs nodes that it leaves out, to compute its inputs or "
        "to pass its outputs on. `additions: true` and `paths` show which."
    )


def _of_rows(scores: Iterable[ViewRow]) -> Iterator[str]:
    """A sentence may come once for each score that it holds for."""
    for score in scores:
        n, coverage = score["n_examples"], Coverage.from_tags(score["tags"])
        n_unequal, n_seen = coverage.n_unequal_left_out, coverage.n_seen_left_out
        if n_aligned := score["n_aligned"]:
            yield (
                f"{n_aligned:,} of the {n:,} pairs differ in token length, and are aligned: their shared "
                "start is matched token by token, and the rest from the end."
            )
        if n_unequal:
            yield (
                f"Under {score['intervention']}, {n_unequal:,} of {n + n_unequal:,} pairs are left out, "
                "since they differ in token length."
            )
        if n_others := (score["n_left_out"] or 0) - n_unequal:
            yield _left_out(n + n_unequal + n_others + (coverage.n_spared or 0), n_seen, n_others - n_seen)
        if n_first_token := score["n_first_token"]:
            yield (
                f"{n_first_token:,} of the {n:,} examples have an answer of several tokens, of which only "
                "the first is scored."
            )
        if score["n_distinct"] < n:
            distinct = counted(score["n_distinct"], "distinct example")
            yield f"Some rows are repeated, so intervals rest on {distinct} among the {n:,}."


def _left_out(n_rows: int, n_seen: int, n_others: int) -> str:
    parts = [f"{n_seen:,} because the circuit was found on them"] * bool(n_seen)
    parts += [f"{n_others:,} because of the study's `n_examples` or `split`"] * bool(n_others)
    return f"Of the task's {n_rows:,} rows, the scores leave out {listed(parts)}."


def _of_mlps(scores: Iterable[ViewRow]) -> Iterator[str]:
    for score in scores:
        if (mlps := CircuitFacts.from_tags(score["tags"]).mlps) == "assumed":
            yield (
                "The circuit's file lists only heads, so every MLP is kept as background. To replace the "
                "MLPs too, set `background: []`."
            )
        elif mlps == "none" and score["level"] != "neuron":
            yield "The circuit keeps no MLP, so every MLP is replaced. To keep them, set `background: m*`."
