"""A prompt and its answers get the tokens that they would have as one text."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from circuitkit.prompts.chat import Rendered
from circuitkit.prompts.spacing import is_unspaced, takes_space
from circuitkit.prompts.tokens import NEAR, Tokens


class Repair(Enum):
    """What was done to the typed spaces. Each value ends the sentence "These rows ..."."""

    ADDED = "have an answer with no leading space, so one is added"
    ADDED_TO_NUMBER = "have a number that continues a spaced list, so a space is added before it"
    MOVED = "have a prompt that ends in a space, which is moved to the start of the answer"
    DOUBLED = "have a space both at the prompt's end and at the answer's start, which is read as one"
    REMOVED = "have an answer that opens the reply with a space, which is removed"


class Spelling(NamedTuple):
    """The tokens of one answer after one prompt."""

    tokens: tuple[int, ...]
    repair: Repair | None = None
    other: tuple[int, ...] = ()  # with one space more or less, where the text cannot tell which is meant

    @property
    def space_added(self) -> bool:
        return self.repair in (Repair.ADDED, Repair.ADDED_TO_NUMBER)


class Joined(NamedTuple):
    """This says how a prompt and its answers meet."""

    n_moved: int  # how many spaces leave the prompt's end, to begin the answers
    spellings: list[Spelling]  # one for each answer


def as_typed(tokens: Tokens, prompt: str, answers: Sequence[str], opens: Rendered | None) -> Joined:
    """No space is added, moved or removed. A chat template still puts its own before a reply."""
    texts = [opens.reply(answer, literal=True) if opens else answer for answer in answers]
    return Joined(0, [Spelling(tokens.following(prompt, text)) for text in texts])


def as_one_text(tokens: Tokens, prompt: str, answers: Sequence[str], opens: Rendered | None) -> Joined:
    """`opens` is the chat's turn, if the answer is the first thing in the reply."""
    if opens and opens.gap is not None:
        return Joined(0, [_opening_reply(tokens, opens, answer) for answer in answers])
    if not prompt.endswith(" "):
        return Joined(0, [_after_text(tokens, prompt, answer) for answer in answers])
    texts = [_without_second_space(prompt, answer) for answer in answers]
    n_moved = max(_n_spaces_joined(tokens, prompt, text) for text in texts)
    kept, spellings = prompt[: len(prompt) - n_moved], []
    for text, answer in zip(texts, answers, strict=True):
        ours, typed = (tokens.following(kept, " " * n_moved + x) for x in (text, answer))
        moved = Spelling(ours, Repair.MOVED if n_moved else None)
        spellings.append(moved if text == answer else Spelling(ours, Repair.DOUBLED, typed))
    return Joined(n_moved, spellings)


def _opening_reply(tokens: Tokens, turn: Rendered, answer: str) -> Spelling:
    ours, typed = (tokens.following(turn.text, turn.reply(answer, literal)) for literal in (False, True))
    return Spelling(ours) if ours == typed else Spelling(ours, Repair.REMOVED, typed)


def _after_text(tokens: Tokens, prompt: str, answer: str) -> Spelling:
    bare = tokens.following(prompt, answer)
    if not answer or prompt[-1].isspace() or answer[0].isspace():
        return Spelling(bare)
    if tokens.starts_with_added(answer) or (is_unspaced(prompt[-1]) and is_unspaced(answer[0])):
        return Spelling(bare)
    spaced = tokens.following(prompt, f" {answer}")
    if takes_space(prompt, answer) and not tokens.ends_with_added(prompt):
        between_digits = prompt[-1].isdigit() and answer[0].isdigit()
        return Spelling(spaced, Repair.ADDED_TO_NUMBER if between_digits else Repair.ADDED, bare)
    return Spelling(bare, other=spaced)


def n_dangling_spaces(tokens: Tokens, prompt: str, possible_answers: Sequence[str]) -> int:
    """Count the prompt's last spaces that would begin its answer, whichever of these that is."""
    return min((_n_spaces_joined(tokens, prompt, answer) for answer in possible_answers), default=0)


def _without_second_space(prompt: str, answer: str) -> str:
    """The one space between two words may have been typed on both sides. An indentation is left alone."""
    typed_twice = prompt[-2:-1].strip() and answer.startswith(" ") and answer[1:2].strip()
    return answer[1:] if typed_twice else answer


def _n_spaces_joined(tokens: Tokens, prompt: str, answer: str) -> int:
    """Count the prompt's last spaces that the tokenizer puts in one token with the answer's start."""
    tail = prompt[-NEAR:]
    if not (n_spaces := len(tail) - len(tail.rstrip(" "))):
        return 0
    whole = tokens.encode(tail + answer)
    for n_moved in range(min(n_spaces + 1, len(tail))):
        kept = tokens.encode(tail[: len(tail) - n_moved])
        if whole[: len(kept)] == kept:
            return n_moved
    return 0
