"""The places that `positions: true` scores each edge, node or unit at. Together they have each token once."""

from collections.abc import Sequence
from itertools import pairwise

from circuitkit.circuits.positions import Position, Span
from circuitkit.errors import InputError
from circuitkit.prompts.example import Example
from circuitkit.prompts.named_positions import DIFF
from circuitkit.study.setting import Setting


def places_in(setting: Setting) -> tuple[str, ...]:
    """Return every token, if the prompts have one length; else the named ones and the stretches."""
    if setting.positions.every_token:
        return tuple(setting.positions.every_token)
    named, examples = dict(setting.positions.named), setting.examples
    has_diff = setting.encoder.gives_diff and DIFF in named
    if has_diff and any(example.index(named[DIFF]) == example.length - 1 for example in examples):
        del named[DIFF]  # it is not a token apart from `end`
    spellings = {position.name: name for name, position in named.items()}
    places: list[Position | Span] = []
    start, waiting = Position(""), list[Position]()
    for number, position in enumerate(order := _distinct(list(named.values()), examples)):
        before, after = order[:number], order[number + 1 :]
        if not all(_is_between(example, before, position, after) for example in examples):
            waiting.append(position)  # it changes places with another, so no stretch can end at it
            continue
        stretch = Span(*start, position._replace(offset=-1), tuple(sorted(waiting)))
        places += [*waiting, *[stretch] * any(example.indices(stretch) for example in examples), position]
        start, waiting = position._replace(offset=1), []
    return tuple(_spelled(place, spellings) for place in (*places, *waiting))


def _distinct(positions: list[Position], examples: Sequence[Example]) -> list[Position]:
    """Of names for the same token in every example, the last stays."""
    by_tokens = {tuple(example.index(position) for example in examples): position for position in positions}
    for example in examples:
        for first, second in pairwise(sorted(by_tokens.values(), key=example.index)):
            if example.index(first) == example.index(second):
                raise InputError(
                    f"`positions` needs each name on a token of its own, and in example {example.row}, "
                    f"`{first}` is `{second}`. Remove one's column."
                )
    return list(by_tokens.values())


def _is_between(example: Example, before: list[Position], position: Position, after: list[Position]) -> bool:
    index = example.index(position)
    return all(example.index(x) < index for x in before) and all(index < example.index(x) for x in after)


def _spelled(place: Position | Span, names: dict[str, str]) -> str:
    first, *others = (anchor._replace(name=names.get(anchor.name, "")) for anchor in place.anchors)
    return str(Span(*first, others[0], tuple(others[1:])) if others else first)
