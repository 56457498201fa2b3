"""Which of a task's rows a circuit is found on, and which are held out to score it."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

from circuitkit.errors import InputError, choices, shown
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.marks import marks_of, unseen
from circuitkit.prompts.table import as_text, column_name
from circuitkit.study.schema import Study
from circuitkit.study.tasks import Warn

_SIDES = dict.fromkeys(("train", "discover", "discovery"), True)
_SIDES |= dict.fromkeys(("test", "validation", "val", "dev", "eval"), False)


class RowChooser:
    def __init__(self, study: Study, encoder: Encoder, drawn: bool, warn: Warn) -> None:
        """A `drawn` task has as many rows as discovery needs, in no order."""
        self._split, self._encoder, self._drawn, self._warn = study.split, encoder, drawn, warn
        self._to_find = self._to_score = list(range(len(encoder.table.rows)))
        if study.split.column:
            sides = self._sides(column_name(study.split.column))
            self._to_find, self._to_score = (
                [n for n, side in enumerate(sides) if side is x] for x in (True, False)
            )
        if study.split.shuffle:
            rng = random.Random(study.seed)
            self._to_find, self._to_score = (
                rng.sample(rows, len(rows)) for rows in (self._to_find, self._to_score)
            )

    def to_find_on(self, n: int | None, usual: int) -> list[int]:
        available = len(self._to_find)
        if (n := n or self._split.n_examples) is None:
            n = max(1, min(usual, available // (1 if self._split.column or self._drawn else 2)))
        if n > available:
            self._warn(f"Discovery asks for {n} examples, and the task has {available} for it: all are used.")
        return sorted(self._to_find[:n])

    def marks(self, rows: Sequence[int]) -> frozenset[str]:
        return marks_of(self._encoder, rows)

    def unseen(self, marks: Collection[str]) -> list[int]:
        """Of the rows that are for scoring."""
        return unseen(self._encoder, self._to_score, marks)

    def held_out(self, found_on: Sequence[int], n: int | None, also: Collection[str] = ()) -> list[int]:
        """Up to `n` that discovery on these rows has not seen, nor a graph with the marks `also`."""
        if not (rows := sorted(self.unseen(self.marks(found_on).union(also))[:n])):
            raise InputError(
                f"{self._encoder.table.source}: discovery on {len(found_on)} examples leaves none to "
                "evaluate on, since a pair that it saw, either way round, is not held out. Lower its "
                "`n_examples`, or set `held_out: false`."
            )
        if not (self._drawn or self._split.column or self._split.shuffle):
            self._warn_if_sorted(found_on, rows)
        return rows

    def avoiding(self, usual: Sequence[int], marks: Collection[str], n: int | None) -> Sequence[int]:
        """For a graph with these marks: the `usual` rows, unless it has seen some and there are others."""
        if len(unseen(self._encoder, usual, marks)) == len(usual):
            return usual
        return sorted(self.unseen(marks)[:n]) or usual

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

    def _warn_if_sorted(self, found_on: Sequence[int], scored: Sequence[int]) -> None:
        """A column whose values come in long runs, and whose mix differs between the two sides."""
        table = self._encoder.table
        for column in table.columns:
            values = [row.cells.get(column, "") for row in table.rows]
            first, second = (Counter(values[n] for n in rows) for rows in (found_on, scored))
            shared = sum(min(first[value] / len(found_on), second[value] / len(scored)) for value in first)
            if shared <= 0.6 and 3 * sum(1 for _ in groupby(values)) <= len(values):
                self._warn(
                    f"{table.source} looks sorted by `{column}`: the circuit is found mostly on "
                    f"{shown(first.most_common(1)[0][0])} and scored mostly on "
                    f"{shown(second.most_common(1)[0][0])}. "
                    "Set `split: {shuffle: true}`, or name a `split.column`."
                )
                return
