"""How far a bundle's values are from those that the model gives again, and how far rounding explains."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from circuitkit.circuits.formats import from_data
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.steps.audit import stored_values
from circuitkit.steps.run import Run
from circuitkit.store.records import Fields
from circuitkit.store.results import baselines_of, read_grid, stored_results
from circuitkit.store.texts import by_example
from circuitkit.study.models import Model
from circuitkit.study.wanted import WantedResult

# What other processors and batches may change: in F, and as a share of the largest value of a kind.
ROUNDING = {"float32": 0.005, "bfloat16": 0.05}
LOOSER = 4  # times that, for one head's, unit's or token's value, which is no average


class Difference(NamedTuple):
    size: float
    allowed: float
    place: str


def of_results(theirs: Run, ours: Run, results: Sequence[WantedResult]) -> Iterator[Difference]:
    """Compare each example's value, and then F: small changes to every example can add up in a ratio."""
    stored, computed = stored_values(theirs, results), stored_values(ours, results)
    for result in results:
        setting, rounding = result.setting, ROUNDING[result.setting.model.entry.dtype]
        names = (setting.model.label, setting.task.label, result.candidate.name, result.variant.name)
        place = ", ".join(filter(None, (*names, result.intervention)))
        if result.key not in stored or result.key not in computed:
            yield Difference(math.inf, 0, f"{place}: a value is not finite")
            continue
        rows = setting.rows(result.intervention)
        old, new = (_values(run, result.key, rows) for run in (theirs, ours))
        gaps = abs(old - new).max(1)
        allowed = rounding * float(abs(new[:, :2]).max())
        yield Difference(float(gaps.max()), allowed, f"{place}, example {rows[gaps.argmax()]}")
        if not stored[result.key].gap:
            continue
        before, after = stored[result.key].faithfulness(), computed[result.key].faithfulness()
        if math.isfinite(before.low) or math.isfinite(after.low):  # else F is noise, and no report shows it
            yield Difference(
                abs(before.value - after.value), rounding * max(1, abs(after.value)), f"{place}, F"
            )
        if math.isfinite(before.low) and math.isfinite(after.low):
            gap = max(abs(before.low - after.low), abs(before.high - after.high))
            allowed = rounding * max(1, abs(after.low), abs(after.high)) ** 2  # a wide one is the less stable
            yield Difference(gap, allowed, f"{place}, an end of F's interval")


def of_texts(theirs: Run, ours: Run, label: str) -> Iterator[Difference]:
    """Count the examples whose texts differ. Where two tokens nearly tie, rounding can choose the other."""
    for file in ours.folder.entries("texts").keys() & theirs.folder.entries("texts").keys():
        old, new = (by_example(run.folder, [file]) for run in (theirs, ours))
        if differing := [example for example in new if old.get(example) != new[example]]:
            yield Difference(len(differing), 0, f"{label}, the generated text of example {min(differing)}")


def _values(run: Run, key: str, rows: Sequence[int]) -> Any:
    """Return [example, 3]: y_clean, y_corrupt and y_circuit."""
    return read_grid(run.folder, [key], rows, stored_results(run.folder).files_with([key]))[0]


def of_predictions(
    theirs: Run, ours: Run, model: Model, keys: Sequence[str], place: str
) -> Iterator[Difference]:
    """Compare the model's own baselines and likeliest tokens on the examples with these keys."""
    stored, computed = (baselines_of(run.folder, keys) for run in (theirs, ours))
    if not (pairs := [(stored[key], computed[key]) for key in stored.keys() & computed.keys()]):
        return
    rounding, sides = ROUNDING[model.entry.dtype], ("y_clean", "y_corrupt")
    old, new = (
        numpy.array([[row[side] for side in sides] for row in rows]) for rows in zip(*pairs, strict=True)
    )
    yield Difference(float(abs(old - new).max()), rounding * float(abs(new).max()), f"{place}, a baseline")
    gap = max(max(_prediction_gaps(*pair), default=0) for pair in pairs)
    yield Difference(gap, LOOSER * LOOSER * rounding, f"{place}, the log-probability of a predicted token")


def _prediction_gaps(old: Fields, new: Fields) -> Iterator[float]:
    """Yield gaps in log-probability, so that tokens that nearly tie may change places."""
    if len(set(old["top_tokens"])) != len(new["top_tokens"]):
        yield math.inf
        return
    if not new["top_tokens"]:  # its metric reads whole texts
        return
    stored, computed = (numpy.log(numpy.add(row["top_probabilities"], 1e-30)) for row in (old, new))
    by_token = dict(zip(new["top_tokens"], computed, strict=True))
    yield float(abs(stored - computed).max())
    yield float(abs(stored - [by_token.get(token, computed[-1]) for token in old["top_tokens"]]).max())
    if old["answer_rank"] != new["answer_rank"]:
        if not (old["answer_rank"] and new["answer_rank"]):
            yield math.inf
            return
        ranks = numpy.array([old["answer_rank"], new["answer_rank"]])
        # Past the listed tokens, a probability is taken to fall in proportion to its rank.
        levels = computed[ranks.clip(1, len(computed)) - 1] - numpy.log((ranks / len(computed)).clip(min=1))
        yield float(abs(levels[0] - levels[1]))


def of_graph(theirs: Run, ours: Run, model: Model, key: str) -> Iterator[Difference]:
    """Compare one file of `graphs`: facts about heads or units, weight norms, or discovery's scores."""
    old, new = (run.folder.read_json("graphs", key) for run in (theirs, ours))
    tolerance, label = LOOSER * ROUNDING[model.entry.dtype], model.label
    if "units" in new:
        yield from _of_units(old, new, tolerance, label)
    elif "active" in new:  # a feature at its threshold may fire on one machine alone
        found, stored = (
            {(place, n) for place, some in enumerate(x["active"]) for n in some} for x in (new, old)
        )
        share = len(found ^ stored) / max(len(found), 1)
        yield Difference(share, tolerance, f"{label}, the share of active features that differ")
    elif "norms" in new:
        yield _of_numbers(old.get("norms"), new["norms"], tolerance, f"{label}, a weight norm")
    elif isinstance(new.get("nodes"), dict):
        yield from _same_keys(old["nodes"], new["nodes"], f"{label}, the observed heads")
        for node in old["nodes"].keys() & new["nodes"].keys():
            yield from _same_keys(old["nodes"][node], new["nodes"][node], f"{label}, {node}")
            for name, value in new["nodes"][node].items():
                difference = _of_numbers(
                    old["nodes"][node].get(name), value, tolerance, f"{label}, {node}'s {name}"
                )
                if name != "pattern" or difference.size > difference.allowed:  # a pattern is rounded
                    yield difference
    else:
        before, after = (_scores_in(data) for data in (old, new))
        yield _of_numbers(before, after, tolerance, f"{label}, a score of discovery", least=0)


def _scores_in(data: Fields) -> Any:
    scores = from_data(data).scores
    return scores.array if isinstance(scores, ScoreTable) else [scores[name] for name in sorted(scores)]


def _of_units(old: Fields, new: Fields, tolerance: float, label: str) -> Iterator[Difference]:
    yield from _same_keys(
        old["fits"] | old["units"], new["fits"] | new["units"], f"{label}, the observed units"
    )
    for site in old["fits"].keys() & new["fits"].keys():
        for before, after in zip(old["fits"][site], new["fits"][site], strict=True):
            yield _of_numbers(
                before or 0, after or 0, tolerance, f"{label}, the fit of the dictionary at {site}"
            )
    for unit in old["units"].keys() & new["units"].keys():
        (old_peaks, old_words), (peaks, words) = old["units"][unit], new["units"][unit]
        # A token that is not among ours may have tied with our last.
        by_token, lowest = {token: value for value, token, *_ in peaks}, peaks[-1][0] if peaks else 0
        before, after = (
            [value for value, *_ in old_peaks],
            [by_token.get(token, lowest) for _, token, *_ in old_peaks],
        )
        sizes = [sorted(abs(peak[0]) for peak in some)[-1:] or [0] for some in (old_peaks, peaks)]
        yield _of_numbers(
            [*before, *sizes[0]], [*after, *sizes[1]], tolerance, f"{label}, {unit}'s activations"
        )
        if len(set(old_words) ^ set(words)) > 2:  # the last place may be a tie
            yield Difference(math.inf, 0, f"{label}, the words that {unit} promotes")


def _same_keys(old: Fields, new: Fields, place: str) -> Iterator[Difference]:
    if old.keys() != new.keys():
        yield Difference(math.inf, 0, place)


def _of_numbers(old: Any, new: Any, tolerance: float, place: str, least: float = 1) -> Difference:
    """Allow a share of the largest of them, or of `least`."""
    if old is None or numpy.shape(old) != numpy.shape(new):
        return Difference(math.inf, 0, place)
    allowed = tolerance * max(least, float(numpy.abs(new).max(initial=0)))
    return Difference(float(numpy.abs(numpy.subtract(old, new)).max(initial=0)), allowed, place)
