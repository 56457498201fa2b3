"""What an intervention declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from circuitkit.engine.replacement import Replacement, Sources
    from circuitkit.prompts.example import Example


DRAWS = 4


class ReplacementInputs(NamedTuple):
    """All that a replacement might depend on, besides the model and the examples."""

    process_weights: bool  # whether a head's constant part counts as output bias
    means: str | None  # a hash of the mean set
    groups: Sequence[str]  # each example's, within which its means are taken
    seed: int
    draws: int = DRAWS  # donors for each example
    unscored: str | None = None  # a hash of the prompts that constants are trained on
    from_end: bool = False  # whether positional means count from the last token


def _as_they_are(examples: Sequence["Example"], seed: int) -> Sequence["Example"]:
    return examples


@dataclass(frozen=True, kw_only=True)
class Intervention:
    name: str
    rank: int  # its place in reports
    phrase: str  # ends "Each output outside the circuit is replaced by", or "of the circuit" for a splice
    brief: str = ""  # ends "when the rest is", in a headline
    colour: str  # mostly from Okabe and Ito's palette, which readers with colour blindness can tell apart
    is_ablation: bool  # if so, it is set against patching for a verdict
    replace: Callable[["Sources"], "Replacement"]
    # The options that it depends on, for the cache. Leaving one out would serve a stale result.
    key: Callable[[ReplacementInputs], object] = lambda options: options
    # Given a task's examples and the seed, those that the engine is to see. Baselines keep the originals.
    prepare: Callable[[Sequence["Example"], int], Sequence["Example"]] = _as_they_are
    # Whether an example's value depends on no other row but through its means, and so outlives their edits.
    rows_apart: bool = False
    paired: bool = False  # reads the corrupt prompt, which must be aligned with the clean one
    means: bool = False  # needs the means of a mean set
    positional: bool = False  # which must reach every position
    donors: bool = False  # takes prompts of a mean set in place of the corrupt one
    trained: bool = False  # needs constants, which are trained for each circuit on other prompts
    is_splice: bool = False  # replaces the circuit itself, as it is listed, and recomputes the rest
    on_corrupt: bool = False  # runs the corrupt prompt, and so takes its replacements from the clean one
    strength: float | None = (
        None  # of steering, which adds to the circuit's outputs in place of replacing them
    )

    @property
    def done(self) -> str:
        """Say what is done to the rest of the model."""
        return self.brief or f"replaced by {self.phrase}"

    @property
    def steers(self) -> bool:
        return self.strength is not None

    @property
    def is_read_by_change(self) -> bool:
        """Say whether a report leads with its change in the metric. No corrupt prompt has a part in it."""
        return self.is_splice and not self.paired

    @property
    def runs_on_any_text(self) -> bool:
        """Say whether it can be put to texts that are not the task's, to measure its side effects."""
        return not (self.paired or self.donors or self.trained or self.positional)

    @property
    def uses_mean_set(self) -> bool:
        return self.means or self.donors
