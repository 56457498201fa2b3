"""The facts that a manifest keeps with the score of each of a study's own circuits."""

from dataclasses import dataclass
from typing import Any

from circuitkit.facts import Facts


@dataclass(frozen=True)
class CircuitFacts(Facts):
    empty: str | None = None  # the key of the empty circuit's result
    background: str | None = None  # the key of the result of its background alone
    n_background: int | None = None
    background_names: str | None = None  # separated by spaces
    base: str | None = None  # the circuit that it is an edit of
    found_on: str | None = None  # the key of the file that marks the pairs that it was found on
    listed: list[str] | None = None  # its parts as they were given, if pruning or a background changed them
    node_groups: dict[str, list[str]] | None = None
    mlps: str | None = None  # "assumed" if its file lists only heads, and "none" if it keeps no MLP
    n_tokens: float | None = None  # of a circuit with positions
    level: str | None = None  # of a circuit with units
    n_possible: int | None = None  # parts at that level
    dictionaries: str | None = None  # each as SITE=IDENTITY, separated by spaces
    defaults: str | None = None  # those that decide its score and were once otherwise
    directions: str | None = None  # the key of the file that has their array
    texts: str | None = None  # the key of what it generates
    clean_texts: str | None = None  # and of what the unmodified model does
    labels: dict[str, str] | None = None  # of its units, the best-scored first
    traced: dict[str, Any] | None = None  # if it is from an attribution graph
    own_examples: list[int] | None = None  # those that have that graph's own prompt


@dataclass(frozen=True)
class ScreeningFacts(Facts):
    screened: str
    # If the circuit was stopped early, the interval on its F that allows for the repeated looks.
    stopped_low: float | None = None
    stopped_high: float | None = None


@dataclass(frozen=True)
class Coverage(Facts):
    """These count the rows of the task that a score aligned, cut to a first token, or left out."""

    n_aligned: int = 0
    n_first_token: int = 0
    n_left_out: int = 0
    n_unequal_left_out: int = 0
    n_seen_left_out: int = 0
    n_spared: int | None = None  # by screening. They are not among those left out.
