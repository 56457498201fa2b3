"""A model with the examples that it is scored on. `preparing.py` makes one."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from circuitkit.audit.sequential import sizes_of_looks
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.table import as_text
from circuitkit.store.schemas import BLOCK
from circuitkit.study.keys import Keys, make_keys
from circuitkit.study.means import MeanPrompts
from circuitkit.study.models import Model
from circuitkit.study.positions import TaskPositions
from circuitkit.study.tasks import Task


@dataclass(frozen=True, eq=False)
class Setting:
    model: Model
    task: Task
    encoder: Encoder = field(repr=False)
    examples: list[Example] = field(repr=False)
    interventions: list[str]
    means: MeanPrompts | None
    seed: int
    draws: int
    unscored: Sequence[Example] = field(default=(), repr=False)  # that constants are trained on
    whole: "Setting | None" = field(default=None, repr=False)  # if it has only some of that one's examples
    side_effects: "Setting | None" = field(default=None, repr=False)  # other texts, with the same means
    _blocks: dict[str, list[list[Example]]] = field(default_factory=dict, repr=False)
    _samples: dict[frozenset[int], "Setting"] = field(default_factory=dict, repr=False)

    @cached_property
    def keys(self) -> Keys:
        return make_keys(self)

    @cached_property
    def positions(self) -> TaskPositions:
        return TaskPositions(self.encoder, self.examples, self.unscored)

    @property
    def positional(self) -> bool:
        return any(INTERVENTIONS[name].positional for name in self.interventions)

    def blocks(self, intervention: str) -> list[list[Example]]:
        """Return the examples that an intervention scores, with like ones together."""
        if intervention not in self._blocks:
            how = INTERVENTIONS[intervention]
            prepared = how.prepare(self.examples, self.seed)
            scored = [example for example in prepared if example.aligned or not how.paired]
            self._blocks[intervention] = in_blocks(scored)
        return self._blocks[intervention]

    def rows(self, intervention: str) -> list[int]:
        """Return the rows that an intervention scores, in order."""
        return sorted(example.row for block in self.blocks(intervention) for example in block)

    def first_copies(self, rows: Sequence[int]) -> list[int]:
        """For each of these rows, return the first that is identical to it.

        A sample's are those of the whole.
        """
        numbers = (self.whole or self)._first_copies
        return [numbers[row] for row in rows]

    @property
    def has_copies(self) -> bool:
        return any(row != first for row, first in self._first_copies.items())

    @cached_property
    def _first_copies(self) -> dict[int, int]:
        firsts: dict[str, int] = {}
        return {row.number: firsts.setdefault(row.key, row.number) for row in self.keys.rows}

    def n_examples(self, intervention: str) -> int:
        return sum(map(len, self.blocks(intervention)))

    def fewer(self, intervention: str, n_examples: int) -> "Setting":
        """Return the setting with a seeded sample of the examples that an intervention scores, and the same
        means. A sample holds all smaller ones.
        """
        rows = self.rows(intervention)
        if n_examples >= len(rows):
            return self
        return self._sample(frozenset(random.Random(self.seed).sample(rows, len(rows))[:n_examples]))

    @cached_property
    def by_itself(self) -> "Setting":
        """Return a sample as a setting of its own, so that the whole's other examples need no baselines."""
        return replace(self, whole=None, _blocks={}, _samples={}) if self.whole else self

    def growing(self) -> list["Setting"]:
        """Return the samples that screening looks at. Each holds the one before, and the last is the whole.

        Until then, they have only examples that every intervention scores.
        """
        rows = sorted(set.intersection(*(set(self.rows(name)) for name in self.interventions)))
        random.Random(self.seed).shuffle(rows)
        return [*(self._sample(frozenset(rows[:n])) for n in sizes_of_looks(len(rows))[:-1]), self]

    def _sample(self, chosen: frozenset[int]) -> "Setting":
        if chosen not in self._samples:
            examples = [example for example in self.examples if example.row in chosen]
            self._samples[chosen] = replace(self, examples=examples, whole=self, _blocks={}, _samples={})
        return self._samples[chosen]

    @cached_property
    def texts(self) -> list[dict[str, object]]:
        """Return the rows of the `prompts` view."""
        texts: list[dict[str, object]] = []
        for example in self.examples:
            cells = {name: as_text(cell) for name, cell in self.encoder.table.rows[example.row].cells.items()}
            roles = ("clean", "corrupt", "correct", "incorrect")
            named = {role: cells.get(self.encoder.roles.get(role, "")) for role in roles}
            prompts = (self.encoder.roles["clean"], self.encoder.roles.get("corrupt"))
            others = [(name, cell) for name, cell in cells.items() if name not in prompts]
            texts.append({"example": example.row, **named, "columns": others})
        return texts

    @cached_property
    def texts_key(self) -> str:
        return digest(self.texts)


def in_blocks(examples: Sequence[Example]) -> list[list[Example]]:
    ordered = sorted(examples, key=lambda example: (len(example.clean), example.clean))
    return [ordered[start : start + BLOCK] for start in range(0, len(ordered), BLOCK)]
