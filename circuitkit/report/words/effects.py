"""What an intervention does to the metric, and what that costs on other texts."""

from circuitkit.interventions import INTERVENTIONS, is_splice
from circuitkit.report.summary import ScoredCircuit, Summary, ViewRow, is_read_by_change
from circuitkit.report.words import names
from circuitkit.report.words.numbers import amount, change_amount, counted

SLIGHT_HARM = 0.1  # in nats a token. Side effects up to this count as equal.


def shown(summary: Summary) -> list[tuple[ScoredCircuit, ViewRow]]:
    """Return the scores that the table of effects has."""
    return [
        (entry, score)
        for entry in summary.entries
        for name, score in entry.scores.items()
        if is_read_by_change(score) or name in entry.side_effects
    ]


def title(summary: Summary) -> str:
    return "Effects and side effects" if any(entry.side_effects for entry in summary.entries) else "Effects"


def key(summary: Summary) -> str:
    pairs = shown(summary)
    sentences = [
        "The change is the metric with the intervention, less the whole model's on the same prompts. "
        "Brackets hold a 95% interval."
    ]
    if any(beside_random(entry, score) for entry, score in pairs):
        sentences.append(
            '"Random" is the mean change of random circuits of the same size, or of random directions of the '
            "same length. Counting this circuit among them, p is the share that do at least as well."
        )
    if costs := [cost for entry, _ in pairs for cost in entry.side_effects.values()]:
        sentences.append(
            f"The side effect is the change in loss on {counted(costs[0]['n_examples'], 'other text')}, in "
            "nats a token. A large one means that the intervention has damaged the model."
        )
    return " ".join(sentences)


def beside_random(entry: ScoredCircuit, score: ViewRow) -> str:
    control = entry.controls.get(score["intervention"])
    if not (control and control["by_change"] and control["p_value"] is not None):
        return ""
    return f"{amount(control['random_change'], signed=True)}, p = {control['p_value']:.2g}"


def side_effect(entry: ScoredCircuit, intervention: str) -> str:
    return change_amount(row) if (row := entry.side_effects.get(intervention)) else ""


def cost(entry: ScoredCircuit, intervention: str) -> str:
    """Return the clause that goes with an effect, if its side effect is known."""
    change = side_effect(entry, intervention)
    return f", and changes the loss on other texts by {change}" * bool(change)


def strongest(entry: ScoredCircuit, on_task: str) -> str:
    """Say what the circuit does under the intervention that has the most effect for its side effect."""

    def worth(score: ViewRow) -> tuple[bool, float]:
        harm = entry.side_effects.get(score["intervention"], {}).get("change") or 0
        return is_splice(score["intervention"]), abs(score["change"]) / max(harm, SLIGHT_HARM)

    scores = [x for x in entry.scores.values() if is_read_by_change(x) and x["change"] is not None]
    if not scores:
        return ""
    score = max(scores, key=worth)
    name = score["intervention"]
    how = names.under(name) if is_splice(name) else f"when the rest is {INTERVENTIONS[name].done}"
    return (
        f"moves {names.metric(score['metric'])}{on_task} from {amount(score['y_clean'])} to "
        f"{amount(score['y_circuit'])} {how}{cost(entry, name)}"
    )


def replies_title(first: ViewRow) -> str:
    changed = f"{first['n_changed']:,} of {counted(first['n_examples'], 'text')}"
    verb = "is" if first["n_changed"] == 1 else "are"
    return f"{names.opening(names.under(first['intervention']))}, {changed} {verb} changed"
