"""Which of a task's rows a circuit is found on, and which are held out to score it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from circuitkit.errors import InputError, choices, shown
from circuitkit.files import digest
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.marks import marks_of, pair_of, unseen
from circuitkit.prompts.table import as_text, column_name
from circuitkit.study.schema import Study
from circuitkit.study.tasks import Warn

_SIDES = dict.fromkeys(("train", "discover", "discovery"), True)
_SIDES |= dict.fromkeys(("test", "validation", "val", "dev", "eval"), False)
DISCOVERY_SHARE = 0.5


class RowChooser:
    def __init__(self, study: Study, encoder: Encoder, drawn: bool, warn: Warn) -> None:
        """A `drawn` task has as many rows as discovery needs, in a random order already."""
        self._split, self._seed, self._encoder, self._drawn = study.split, study.seed, encoder, drawn
        self._shuffled, self._warn = study.split.shuffle and not drawn, warn
        self._to_find = self._to_score = list(range(len(encoder.table.rows)))
        if study.split.column:
            sides = self._sides(column_name(study.split.column))
            self._to_find, self._to_score = (
                [n for n, side in enumerate(sides) if side is x] for x in (True, False)
            )

    def to_find_on(self, n: int | None, most: int) -> list[int]:
        """Choose exactly `n` rows. With no number given, about half of a file's, and no more than `most`."""
        if (n := n or self._split.n_examples) is None:
            n = max(1, min(most, self._n_spared()))
        if n > (available := len(self._to_find)):
            self._warn(f"Discovery asks for {n} examples, and the task has {available} for it: all are used.")
        rows = sorted(self._to_find, key=self._draws.__getitem__) if self._shuffled else self._to_find
        return sorted(rows[:n])

    def held_out(self, found_on: Sequence[int], n: int | None, also: Collection[str] = ()) -> list[int]:
        """Choose up to `n` rows that discovery on these has not seen, nor a graph with the marks `also`."""
        if not (rows := self._unseen(marks_of(self._encoder, found_on).union(also), n)):
            raise InputError(
                f"{self._encoder.table.source}: discovery on {len(found_on)} examples leaves none to "
                "evaluate on, since a pair that it saw, either way round, is not held out. Lower its "
                "`n_examples`, or set `held_out: false`."
            )
        return rows

    def avoiding(self, usual: Sequence[int], marks: Collection[str], n: int | None) -> Sequence[int]:
        """For a graph with these marks, return the `usual` rows, or others if it has seen some of those."""
        if len(unseen(self._encoder, usual, marks)) == len(usual):
            return usual
        if not (rows := self._unseen(marks, n)):
            raise InputError(
                f"the circuit was found on every pair of {self._encoder.table.source}, and a score on those "
                "would flatter it. Add other pairs, or give its entry `held_out: false` to score it on these."
            )
        return rows

    def _unseen(self, marks: Collection[str], n: int | None) -> list[int]:
        rows = unseen(self._encoder, self._to_score, marks)
        if self._shuffled and n:
            rows.sort(key=self._draws.__getitem__, reverse=True)
        return sorted(rows[:n])

    def _n_spared(self) -> int:
        available = len(self._to_find)
        if self._split.column or self._drawn:
            return available
        if not self._shuffled:
            return available // 2
        below = sum(draw < DISCOVERY_SHARE for draw in self._draws)
        return below if below < available else sum(draw < max(self._draws) for draw in self._draws)

    @cached_property
    def _draws(self) -> list[float]:
        """Return a number from 0 to 1 for each row, which depends on its prompt and the seed, and not on its
        place.

        Discovery takes the lowest. Rows with one clean prompt draw alike, and so do the two ways round of a
        pair, since a circuit that has seen one of them is not scored on the others.
        """
        pairs = [pair_of(self._encoder, row) for row in range(len(self._encoder.table.rows))]
        partners = defaultdict(set)
        for clean, corrupt in pairs:
            partners[clean].add(corrupt)
        draws = []
        for clean, corrupt in pairs:
            both_ways = partners[clean] == {corrupt} and partners.get(corrupt) == {clean}
            prompt = min(as_text(clean), as_text(corrupt)) if both_ways else as_text(clean)
            draws.append(int(digest("split", self._seed, prompt)[:12], 16) / 16**12)
        return draws

    def _sides(self, column: str) -> list[bool]:
        table, sides = self._encoder.table, []
        if column not in table.columns:
            raise InputError(
                f"{table.source}: `split.column` names no column. {choices(column, table.columns)}"
            )
        for row in table.rows:
            if (value := as_text(row.cells.get(column, "")).strip().casefold()) not in _SIDES:
                raise InputError(
                    f"{table.source}, {row.place}: `{column}` is {shown(value)}. Write train or test."
                )
            sides.append(_SIDES[value])
        if len(set(sides)) < 2:
            raise InputError(
                f"{table.source}: `{column}` puts every row on one side. Mark some train, some test."
            )
        return sides
