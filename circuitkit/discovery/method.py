"""What a discovery method declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from circuitkit.circuits.catalog import LEVELS, Catalog
from circuitkit.discovery.search import Schedule
from circuitkit.engine import Floats
from circuitkit.prompts.example import Example

if TYPE_CHECKING:
    from circuitkit.engine.session import Session


class Part(NamedTuple):
    """Some examples and names to score. A killed discovery resumes from its last whole part."""

    examples: Sequence[Example]
    names: range  # into the catalog
    catalog: Catalog
    options: Mapping[str, Any]  # the method's own


class Option(NamedTuple):
    """A method's own. It becomes a key of a study's entry, a flag of `discover` and an argument in Python."""

    type: object  # as pydantic reads it
    default: object  # None if it must be given, and "" if it may be left out
    metavar: str | None  # None for a switch
    help: str


@dataclass(frozen=True)
class Method:
    name: str
    # Gives [example, name], as `Session.attributions` does: how much the metric is higher with that
    # entry than with it patched.
    score: Callable[["Session", Part], Floats] | None = None
    schedule: Schedule | None = None  # of a method that searches for a circuit, in place of `score`
    trains: bool = False  # whether it learns a mask, in place of either
    finds_direction: bool = False  # in place of any of those
    goal: str | None = None  # the key that a search takes its goal from
    options: Mapping[str, Option] = field(default_factory=dict)
    levels: tuple[str, ...] = LEVELS  # the first is its default
    gradients: bool = False
    needs_float32: bool = False  # whether it goes by the measured effect of single edges or nodes
    needs_plain_layers: bool = False  # attention and dense MLPs
    refuses: Mapping[str, str] = field(default_factory=dict)  # a metric -> why
    n_examples: int = 128  # that it takes unless told, and at most half of the task
    examples_a_part: int = 32
    # What a score is, for reports. It ends "An edge's score is".
    measures: str = "an estimate of how much worse {metric} gets when that part alone is patched"
    names_a_part: Mapping[str, int] = field(default_factory=dict)  # by level; by default all at once
