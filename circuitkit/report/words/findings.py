"""What a report leads with: the finding, how the whole model does, and what the run cost."""

from collections.abc import Iterator

from circuitkit.interventions import DENOISING, INTERVENTIONS, NOISING, is_splice
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow, is_read_by_change
from circuitkit.report.words import effects, judgements, names
from circuitkit.report.words.numbers import amount, counted, faithfulness, is_shown_f, listed, percent
from circuitkit.statistics import EMPTY_MATTERS, STRONG

N_LEADING = 3
_BREACHES = {"min_faithfulness": "F is", "max_drop": "F fell by"}
NOTHING = 0.005  # an F that rounds to 0%


def finding(summary: Summary) -> list[str]:
    """Return the headline, and then a sentence or two for each other leading circuit."""
    if not summary.entries:
        return [_without_circuits(summary)]
    if summary.n_circuits <= N_LEADING or all(map(is_splice, summary.interventions_with_f)):
        first, *others = summary.entries if summary.n_circuits <= N_LEADING else leading(summary)
        return [*_account(summary, first), *(" ".join(_account(summary, x, first)) for x in others)]
    best, what = leading(summary)[0], _all_circuits(summary)
    if summary.n_meaningless == summary.n_circuits:
        return [f"{what}, none has a faithfulness score, because {best.main['why_no_band']}."]
    n, judged = summary.n_always_strong, [name for name in summary.interventions if not is_splice(name)]
    how = names.under(judged[0]) if len(judged) == 1 else f"under all {len(judged)} interventions"
    counts = listed(f"{summary.strong[name]:,} {names.under(name)}" for name in judged)
    return [
        f"{what}, {n or 'none':{',' if n else ''}} {'keep' if n > 1 else 'keeps'} at least {STRONG:.0%} of "
        f"the behaviour {how}.",
        *[f"Taking one intervention at a time, the number that do is {counts}."] * (len(judged) > 1),
        " ".join(
            [*["This one comes nearest to the whole model."] * (best.rank == 1), *_account(summary, best)]
        ),
    ]


def leading(summary: Summary) -> list[ScoredCircuit]:
    return sorted(summary.entries, key=lambda entry: entry.rank)[:N_LEADING]


def _all_circuits(summary: Summary) -> str:
    if len(summary.performance) != 1:
        return f"Of {summary.n_circuits:,} combinations of circuit, model and task"
    [row] = summary.performance
    return (
        f"Of {summary.n_circuits:,} circuits of {names.model(row['model'])} for "
        f"{summary.task_in_words(row['task'])}"
    )


def _without_circuits(summary: Summary) -> str:
    if len(summary.performance) != 1:
        return "No circuit is scored here. This is how each whole model does on each task."
    [row] = summary.performance
    model, task = names.model(row["model"]), summary.task_in_words(row["task"])
    if summary.strongest:
        return f"These maps show where {model} carries the behaviour on {task}."
    return f"No circuit is scored here. This is how the whole of {model} does on {task}."


def _account(summary: Summary, entry: ScoredCircuit, after: ScoredCircuit | None = None) -> list[str]:
    """Say what a circuit keeps. If it comes `after` another, what that one's account has said is left out."""
    subject = f"the circuit {entry.names.circuit} ({names.size(entry)})"
    on_task = f" on {summary.task_in_words(entry.names.task)}"
    if after and after.names[:3] == entry.names[:3]:
        subject, on_task = names.opening(subject), ""
    else:
        subject = f"On {names.model(entry.names.model)}, {subject}"
    with_f = [score for score in entry.scores.values() if not is_read_by_change(score)]
    scores = [score for score in with_f if score["meaningful"]]
    if not with_f and (effect := effects.strongest(entry, on_task)):
        return [f"{subject} {effect}."]
    if not scores:
        why = entry.main["why_no_band"]
        return [f"{subject} has no faithfulness score{on_task}, because {why}.", *_changes(entry)]
    kept = [score for score in scores if not is_splice(score["intervention"])]
    clauses = [_kept(kept, on_task, briefly=bool(after))] if kept else []
    clauses += [*_spliced(entry, "" if kept else on_task), *filter(None, [effects.strongest(entry, "")])]
    sentences = [f"{subject} {clauses[0]}.", *(f"It {clause}." for clause in clauses[1:])]
    if entry.main["status"] == "inverted":
        sentences[0] += " But the corrupt prompts score better than the clean ones, so read this with care."
    return sentences


def _kept(scores: list[ViewRow], on_task: str, briefly: bool) -> str:
    """Give the shares from the highest down. Those of 0 or less come as one."""

    def how(some: list[ViewRow]) -> str:
        if briefly:
            return names.under(*(score["intervention"] for score in some), word="or")
        return "when the rest is " + listed((INTERVENTIONS[x["intervention"]].done for x in some), "or")

    scores = sorted(scores, key=lambda score: -score["faithfulness"])
    shares = [
        (percent(x["faithfulness"]), how([x]) + _floor(x)) for x in scores if x["faithfulness"] >= NOTHING
    ]
    if none := scores[len(shares) :]:
        shares.append(("none", how(none)))
    (share, when), *others = shares
    clauses = [f"keeps {share} of the behaviour{on_task} {when}", *map(" ".join, others)]
    return ", ".join([*clauses[:-1], f"and {clauses[-1]}"]) if others else clauses[0]


def _floor(score: ViewRow) -> str:
    """A share must not be read alone if much of it comes without the circuit."""
    if (score["background_score"] or 0) >= EMPTY_MATTERS:
        return f" (its background alone keeps {percent(score['background_score'])})"
    return (
        f" (keeping nothing gives {percent(score['empty_score'])})" if judgements.empty_matters(score) else ""
    )


def _spliced(entry: ScoredCircuit, on_task: str) -> list[str]:
    scores = {name: score["faithfulness"] for name, score in entry.scores.items() if score["meaningful"]}
    clauses = []
    if DENOISING.name in scores:
        share = f"{scores[DENOISING.name]:z.0%} of the behaviour{on_task}"
        clauses.append(f"restores {share} when its clean outputs are put into the corrupt run")
    if NOISING.name in scores:
        share = f"{1 - scores[NOISING.name]:z.0%} of the behaviour{'' if clauses else on_task}"
        clauses.append(f"destroys {share} when its corrupt outputs are put into the clean run")
    return [", and ".join(clauses)] if clauses else []


def _changes(entry: ScoredCircuit) -> Iterator[str]:
    for name, score in entry.scores.items():
        if score["change"] is not None:
            own_f = f" has F = {faithfulness(score['faithfulness'])} and" if is_shown_f(score) else ""
            change = judgements.change_in_metric(score) + effects.cost(entry, name)
            yield f"{names.opening(names.under(name))}, it{own_f} {change}."


def performance(row: ViewRow) -> str:
    """Say how the whole model does."""
    sides = ""
    if row["y_corrupt"] is not None:
        sides = f" on the clean prompts and {amount(row['y_corrupt'], 3)} on the corrupt ones,"
    text = (
        f"With the whole model, {names.metric(row['metric'])} averages {amount(row['y_clean'], 3)}{sides} "
        f"over {counted(row['n_examples'], 'example')}."
    )
    if row.get("median_rank") is not None:
        text += (
            f" The correct answer is its top token on {row['top_1']:.0%} of the clean prompts, and has a "
            f"median rank of {row['median_rank']:g}."
        )
    return text


def shortened(summary: Summary) -> str:
    """Say so if the table leaves circuits out."""
    if len(summary.entries) == summary.n_circuits:
        return ""
    return (
        f"{len(summary.entries):,} of {summary.n_circuits:,} circuits are shown. The view `scores` has them "
        "all."
    )


def alert(summary: Summary, row: ViewRow) -> str:
    """An alert's value is F, a fall in F or a query's own number, as its expectation has it."""
    rules = (
        rule for run in summary.runs if run["run_id"] == row["run_id"] for rule in run["resolved"]["expect"]
    )
    rule: ViewRow = next((rule for rule in rules if rule["name"] == row["expectation"]), {})
    is_about = {key: rule.get(key) is not None or row["expectation"].startswith(key) for key in _BREACHES}
    verb = next((words for key, words in _BREACHES.items() if is_about[key]), "the query gives")
    value = "there is no score to check" if row["value"] is None else f"{verb} {row['value']:.4g}"
    return f"{row['expectation']}, for {names.place(row)}: {value}."


def cache(run: ViewRow) -> str:
    """Say what a run computed. One from an earlier release did not count its values."""
    text = (
        f"Run {run['run_id']} of {run['study']}. Scores: {run['computed']:,} computed, {run['cached']:,} "
        "cached."
    )
    if run["values_cached"] is None or not (total := run["values_cached"] + run["values_computed"]):
        return text
    return (
        f"{text} The cache saved {run['values_cached']:,} of {total:,} values "
        f"({run['values_cached'] * 100 // total}%). A value is one circuit, control or map cell on one "
        "example."
    )
