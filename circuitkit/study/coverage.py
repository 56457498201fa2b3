"""What a report must say of a score's rows: how many were aligned, cut to a first token, or left out."""

from circuitkit.interventions import INTERVENTIONS
from circuitkit.prompts.marks import unseen
from circuitkit.store.score_facts import Coverage
from circuitkit.study.setting import Setting


def coverage(setting: Setting, intervention: str, found_on: frozenset[str]) -> Coverage:
    """`found_on` has the marks of the pairs that the circuit has seen."""
    encoder, scored = (
        setting.encoder,
        [example for block in setting.blocks(intervention) for example in block],
    )
    is_drawn, whole = isinstance(setting.task.prompts, str), setting.whole or setting
    others = [] if is_drawn else sorted(set(range(len(encoder.table.rows))) - {e.row for e in whole.examples})
    n_unequal = len(setting.examples) - len(scored)
    n_long = sum(encoder.answers[example.row].are_long for example in scored)
    return Coverage(
        n_aligned=sum(bool(example.counterparts) for example in scored) * INTERVENTIONS[intervention].paired,
        n_first_token=0 if setting.task.metric.whole else n_long,
        n_left_out=n_unequal + len(others),
        n_unequal_left_out=n_unequal,
        n_seen_left_out=len(others) - len(unseen(encoder, others, found_on)),
        n_spared=len(whole.examples) - len(setting.examples) or None,
    )
