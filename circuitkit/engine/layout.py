"""A batch of prompts as flat rows: one row for each distinct prefix, and none for padding.

Prompts that start alike share rows. Under patching, the rows before a pair's first difference hold the
same values in every run, so they are numbered last and no circuit computes them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from circuitkit.circuits.positions import END, EVERYWHERE, Span, Where
from circuitkit.circuits.units import Numbers
from circuitkit.engine.past import Past
from circuitkit.prompts.example import Example


def indices(values: Sequence[object] | Tensor | Numbers, device: torch.device) -> Tensor:
    """Put integers on the device, without waiting for it."""
    return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=True)


@dataclass(frozen=True)
class RowSet:
    """Some of a layout's rows, and how attention lays them out as queries."""

    at: slice | Tensor  # selects them from a [row, ...] tensor
    numbers: Tensor  # [selected]
    queries: Tensor  # [example, query]: row numbers, padded
    positions: Tensor  # [example, query]
    pick: Tensor  # [selected]: each row's place in `queries`, flattened

    def __len__(self) -> int:
        return len(self.numbers)


class _Token(NamedTuple):
    """All that decides a row's values. Tokens of several examples that agree in all of it share a row."""

    before: Hashable  # the row of the token before it; or, for the first, `_setting_of` its example
    clean: int
    corrupt: int
    counterpart: Hashable  # where its replacement comes from, if a pair's lengths differ
    owner: int | None  # its example, if that is to share no live row


class _Row(NamedTuple):
    owner: int  # the first example that has it
    position: int
    clean: int
    corrupt: int
    is_live: bool  # whether any circuit can change its values


def _setting_of(example: Example) -> Hashable:
    """Return what decides an example's means, and where its named positions fall."""
    setting = (example.length, example.start, example.group, *example.positions.items())
    return (setting, example.original.counterparts) if example.original else setting


def _share_rows(
    examples: Sequence[Example], paired: bool, apart: bool, all_live: bool
) -> tuple[list[_Row], list[list[int]]]:
    """Return the distinct rows, and for each example the numbers of its own."""
    numbers: dict[_Token, int] = {}
    rows, grid = list[_Row](), list[list[int]]()
    for owner, example in enumerate(examples):
        before, is_live, own = _setting_of(example), all_live or not paired, []
        is_unequal = paired and bool(example.counterparts)
        for position, clean in enumerate(example.clean):
            partner = example.counterparts[position] if is_unequal else position
            corrupt = example.corrupt[partner] if paired else clean
            is_live = is_live or clean != corrupt or partner != position or position >= example.length - 1
            # Counterparts may skip tokens, which bear on the replacement all the same.
            counterpart = (partner, example.corrupt) if is_live and is_unequal else None
            token = _Token(before, clean, corrupt, counterpart, owner if apart and is_live else None)
            if token not in numbers:
                numbers[token] = len(rows)
                rows.append(_Row(owner, position, clean, corrupt, is_live))
            own.append(before := numbers[token])
        grid.append(own)
    return rows, grid


def _goes_on(where: Where) -> bool:
    """Say whether its positions take in `end`, which is also each token that follows the prompt."""
    return END.positions <= {place.last if isinstance(place, Span) else place for place in where.positions}


class Layout:
    def __init__(
        self,
        examples: Sequence[Example],
        device: torch.device,
        paired: bool = False,
        apart: bool = False,
        all_live: bool = False,
        past: Past | None = None,
    ) -> None:
        """`paired` also lays out the corrupt prompts, which must be aligned with the clean ones.

        With `apart`, examples share no live row, and each one's are a run: `live_counts` has the lengths.
        With `all_live`, a pair's two runs may differ even before its prompts do.
        With a `past`, the heads remember these tokens, so that `NextTokens` can follow them.
        """
        self.examples, self.device, self.past = examples, device, past
        rows, grid = _share_rows(examples, paired, apart, all_live)
        width, table = max(map(len, grid)), torch.tensor(rows)
        order = table[:, -1].logical_not().argsort(stable=True)  # the live rows first
        table = table[order, :-1]
        self._grid = order.argsort()[torch.tensor([own + own[-1:] * (width - len(own)) for own in grid])]
        self._owner, self._position = table[:, 0], table[:, 1]
        self._selected: dict[Where, RowSet] = {}
        self.n_rows, self.n_live = len(rows), sum(row.is_live for row in rows)
        self.live_counts = self._owner[: self.n_live].bincount(minlength=len(examples)).tolist()
        self.grid = indices(self._grid, device)  # [example, position], padded with the last row
        self.owner, self.position, self.clean, self.corrupt = indices(table.T.contiguous(), device)  # [row]
        self.last = self.grid[:, -1]  # [example]
        self.n_positions = width

    def of_grid(self, grid: Tensor, rows: RowSet) -> Tensor:
        """Map [example, position, width] to [selected, width]."""
        return grid[self.owner[rows.at], self.position[rows.at]]

    @cached_property
    def of_corrupt(self) -> "Layout":
        """Lay out the corrupt prompts by themselves."""
        prompts = [Example(example.corrupt, example.corrupt) for example in self.examples]
        return Layout(prompts, self.device, past=self.past and Past(self.past.n_positions))

    def counterparts(self) -> Tensor:
        """Return [row]: each row's counterpart among the rows `of_corrupt`."""
        partners = [
            self.examples[owner].counterparts[position] if self.examples[owner].counterparts else position
            for owner, position in zip(self._owner.tolist(), self._position.tolist(), strict=True)
        ]
        return indices(self.of_corrupt._grid[self._owner, torch.tensor(partners)], self.device)

    def all_rows(self) -> RowSet:
        return self._rows(torch.arange(self.n_rows), slice(None))

    def rows(self, where: Where) -> RowSet:
        """Return the live rows at these positions."""
        if where not in self._selected:
            marked = torch.zeros(self.n_rows, dtype=torch.bool)
            for position in where.positions:
                cells = [(number, i) for number, e in enumerate(self.examples) for i in e.indices(position)]
                marked[self._grid[[number for number, _ in cells], [index for _, index in cells]]] = True
            if _goes_on(where):
                marked |= self._position >= torch.tensor([e.length for e in self.examples])[self._owner]
            numbers = (marked[: self.n_live] ^ where.inverted).nonzero()[:, 0]
            self._selected[where] = self._rows(numbers, slice(self.n_live) if where == EVERYWHERE else None)
        return self._selected[where]

    def marks(self, places: Sequence[Where]) -> Tensor:
        """Return [live row, place]: whether the row is at those positions."""
        columns = {where: column for column, where in enumerate(dict.fromkeys(places))}
        marks = torch.zeros(self.n_live, len(columns), dtype=torch.bool, device=self.device)
        for where, column in columns.items():
            marks[self.rows(where).numbers, column] = True
        return marks[:, indices([columns[where] for where in places], self.device)]

    def rows_from(self, where: Where) -> RowSet:
        """Return the rows that a change at these positions can reach, and the last ones in any case."""
        marked = torch.zeros(self.n_rows, dtype=torch.bool)
        marked[self.rows(where | END).numbers.cpu()] = True
        marked[self._grid[marked[self._grid].cumsum(1) > 0]] = True
        return self._rows(marked.nonzero()[:, 0], None)

    @cached_property
    def last_among_ends(self) -> Tensor:
        """Return [example]: where each one's last row is among `rows(END)`."""
        return torch.searchsorted(self.rows(END).numbers, self.last.contiguous())

    def _rows(self, numbers: Tensor, span: slice | None) -> RowSet:
        owner, position = self._owner[numbers], self._position[numbers]
        asked = torch.zeros_like(self._grid)
        asked[owner, position] = 1
        column = asked.cumsum(1)[owner, position] - 1
        width = max(int(asked.sum(1).max()), 1)
        positions = torch.zeros(len(asked), width, dtype=torch.long)
        positions[owner, column] = position
        parts = (numbers, self._grid.gather(1, positions), positions, owner * width + column)
        moved = [indices(part, self.device) for part in parts]
        return RowSet(span or moved[0], *moved)


class NextTokens(Layout):
    """One more token after each prompt of a layout, and after its corrupt twin. Each is a row."""

    def __init__(self, before: Layout, tokens: Tensor) -> None:
        assert before.past
        before.past.next_token()
        self._before, self.n_positions = before, before.n_positions + 1
        self.examples, self.device, self.past = before.examples, before.device, before.past
        self.n_rows = self.n_live = len(tokens)
        self.owner = self.last = torch.arange(self.n_rows, device=self.device)
        self.grid, self.position = self.owner[:, None], before.position[before.last] + 1
        self.clean = self.corrupt = tokens

    @cached_property
    def of_corrupt(self) -> Layout:
        return NextTokens(self._before.of_corrupt, self.corrupt)

    def counterparts(self) -> Tensor:
        return self.owner

    def all_rows(self) -> RowSet:
        return self._first(self.n_rows)

    def rows(self, where: Where) -> RowSet:
        return self._first(self.n_rows if _goes_on(where) != where.inverted else 0)

    def _first(self, count: int) -> RowSet:
        return RowSet(slice(count), self.owner[:count], self.grid, self.position[:, None], self.owner[:count])
