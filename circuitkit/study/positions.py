"""The positions that a task's examples have, and the checks that a circuit uses only those."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.names import places_of
from circuitkit.circuits.positions import EVERYWHERE, Place, Position, Span, Where
from circuitkit.errors import InputError, shown
from circuitkit.prompts.encode import Encoder
from circuitkit.prompts.example import Example
from circuitkit.prompts.named_positions import DIFF
from circuitkit.prompts.table import as_typed
from circuitkit.study.unscored import check_position


@dataclass(frozen=True, eq=False)
class TaskPositions:
    encoder: Encoder
    examples: Sequence[Example]
    unscored: Sequence[Example]  # the prompts that constants are trained on, which need the positions too
    _checked: set[Place] = field(default_factory=set)

    @cached_property
    def named(self) -> dict[str, Position]:
        """Return the task's own positions or else `diff`, and `end`, by their typed names, in their average
        order.
        """
        columns = [role for role in self.encoder.roles if role.startswith("pos_") and role != "pos_end"]
        named = {as_typed(role)[4:]: Position(role[4:]) for role in columns} | {"end": Position("end")}
        if self.encoder.gives_diff and all(DIFF in example.positions for example in self.examples):
            named = {DIFF: Position(DIFF)} | named
        self.check(set(named.values()))
        return dict(sorted(named.items(), key=lambda item: sum(e.index(item[1]) for e in self.examples)))

    @cached_property
    def every_token(self) -> dict[str, Position]:
        """Return every token after BOS, if the prompts have one length."""
        lengths = {len(example.clean) - example.start for example in self.examples}
        return {str(index): Position("", index) for index in range(lengths.pop() if len(lengths) == 1 else 0)}

    def check(self, places: Collection[Place]) -> None:
        for place in sorted(set(places) - self._checked):
            for example in self.examples:
                for anchor in place.anchors:
                    self._check_example(example, anchor, in_range=isinstance(place, Span))
                if not example.has(place):
                    first, last = (example.index(end) - example.start for end in place.anchors[:2])
                    raise InputError(
                        f"{self.encoder.table.source}, {self.encoder.table.rows[example.row].place}: the "
                        f"range `{place}` runs from token {first} to {last}, which is backwards or outside "
                        "the prompt. Correct it; indices leave BOS out."
                    )
            check_position(self.unscored, place)
            self._checked.add(place)

    def n_tokens(self, circuit: Circuit) -> float:
        """Count how many tokens after BOS its edges, or its nodes and units, are kept at in all, on
        average.
        """
        if circuit.edges is None:
            counts = Counter(places_of(circuit.placed_names).values())
        else:
            counts = Counter(circuit.edge_places.get(edge, EVERYWHERE) for edge in circuit.edge_list())

        def covered(example: Example, where: Where) -> int:
            listed = len({index for place in where.positions for index in example.indices(place)})
            return len(example.clean) - example.start - listed if where.inverted else listed

        return fmean(
            sum(n * covered(example, where) for where, n in counts.items()) for example in self.examples
        )

    def _check_example(self, example: Example, position: Position, in_range: bool) -> None:
        table, name = self.encoder.table, position.name
        place, length = f"{table.source}, {table.rows[example.row].place}", len(example.clean) - example.start
        if name not in ("", "end") and name not in example.positions:
            raise InputError(self._why_unknown(name, example.row))
        if name == "end" and example.positions.get("end", length - 1) != length - 1:
            raise InputError(
                f"{place}: `end` is given as {example.positions['end']}, but with this model's tokenizer the "
                f"last token is {length - 1}. Correct the positions, which count from 0 and leave BOS out."
            )
        if not (in_range or example.has(position)):
            raise InputError(
                f"{place}: the position `{position}` is token {example.index(position) - example.start}, and "
                f"the prompt has tokens 0 to {length - 1}. Correct the position; indices leave BOS out."
            )

    def _why_unknown(self, name: str, number: int) -> str:
        encoder, table = self.encoder, self.encoder.table
        place = f"{table.source}, {table.rows[number].place}"
        if fault := encoder.position_faults.get((number, name)):
            return f"{place}: {fault}"
        if column := encoder.position_columns.get(name):
            cell = table.rows[number].cells.get(column, "")
            return f"{place}: `{column}` is {shown(cell)}, past the prompt's end. Count tokens from 0."
        if name == DIFF and encoder.gives_diff:
            return f"{place}: the two prompts are the same, so the row has no position `{DIFF}`. Remove it."
        known = ["end", *encoder.position_columns, *[DIFF] * encoder.gives_diff]
        return (
            f"the position `{name}` is unknown: {table.source} has no column `pos_{name}`. Add it, "
            f"or use a token index or one of: {', '.join(dict.fromkeys(known))}."
        )
