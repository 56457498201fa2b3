"""What is wanted of a mask's circuit besides: its training curve, its trained score, and what it avoided."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from circuitkit.analyses.analysis import Variant
from circuitkit.facts import Facts
from circuitkit.study.wanted import Candidate, Training, WantedResult, fit, wanted_result

MOST_TRAINED, N_WINDOWS = 128, 20  # examples that are scored again; points of a curve


@dataclass(frozen=True)
class TrainingCurve(Facts):
    objective: str
    points: list[tuple[int, int, int, float]]


@dataclass(frozen=True)
class SharedParts(Facts):
    """These count the parts of a mask's circuit, of the circuit that it avoided, and of both."""

    n_own: int
    n_avoided: int
    n_shared: int


def training_results(candidate: Candidate) -> Iterator[WantedResult]:
    if not (training := candidate.training):
        return
    [name] = training.setting.interventions
    curve = TrainingCurve(training.objective, _curve(training))
    yield wanted_result(candidate, Variant("training", None, None, curve), name)
    if not candidate.graph.marks_circuit:
        return
    if name in candidate.setting.interventions:
        setting, circuit = training.setting.fewer(name, MOST_TRAINED).by_itself, candidate.under(name)
        yield WantedResult(
            candidate, Variant("trained", None, circuit), setting, name, setting.keys.result(circuit, name)
        )
    if training.avoided:
        other, of_nodes = fit(candidate.setting, "", training.avoided), candidate.circuit.edges is None
        ours, theirs = candidate.claim.names(of_nodes), other.claim.names(of_nodes)
        counts = SharedParts(len(ours), len(theirs), len(ours & theirs))
        for name in candidate.setting.interventions:
            variant = Variant("avoided", training.avoided_name, other.under(name), counts)
            yield wanted_result(candidate, variant, name)


def _curve(training: Training) -> list[tuple[int, int, int, float]]:
    """For each window of steps and band of sizes, return the last step, the band's ends, and the mean loss.

    Each step has a size of its own, which decides its loss far more than the training so far does.
    """
    largest, n_steps = max(size for size, _ in training.steps), len(training.steps)
    ends = sorted({0, largest // 16, largest // 4, largest})
    losses, a_window = defaultdict(list), -(-n_steps // N_WINDOWS)
    for step, (size, loss) in enumerate(training.steps):
        band = bisect_left(ends, size)
        losses[min(n_steps, (step // a_window + 1) * a_window), ends[band - 1] + 1, ends[band]].append(loss)
    return [(*place, fmean(own)) for place, own in sorted(losses.items())]
