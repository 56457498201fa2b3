"""What a discovery method declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from circuitkit.discovery.search import Schedule
from circuitkit.prompts.example import Example

if TYPE_CHECKING:
    from circuitkit.engine.session import Session


class Part(NamedTuple):
    """Some examples and names to score. A killed discovery resumes from its last whole part."""

    examples: Sequence[Example]
    names: range  # into `Shape.names`
    nodes: bool
    options: Mapping[str, Any]  # the method's own


@dataclass(frozen=True)
class Method:
    name: str
    # Gives [example, name]: how much the metric is higher with that edge or node than with it patched.
    score: Callable[["Session", Part], Any] | None = None
    schedule: Schedule | None = None  # of a method that searches for a circuit, in place of `score`
    goal: str | None = None  # the key that a search takes its goal from
    options: Mapping[str, Any] = field(default_factory=dict)  # the keys that only it takes, with defaults
    levels: tuple[str, ...] = ("edge", "node")  # the first is its default
    gradients: bool = False
    refuses: Mapping[str, str] = field(default_factory=dict)  # a metric -> why
    examples_a_part: int = 32
    names_a_part: Mapping[str, int] = field(default_factory=dict)  # by level; by default all at once
