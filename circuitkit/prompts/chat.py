"""A prompt as a user's turn in a chat, and where its words then are."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from circuitkit.errors import InputError, shown
from circuitkit.prompts.tokens import Tokens

ROLES = ("system", "prefill")
# Some tokenizers spell their template's marks in ordinary tokens, as Mistral's first did with [INST].
_MARK = re.compile(r"<\|[^|\s]+\|>|\[/?[A-Z_]{3,}\]|<<[A-Z/]+>>")


class Turn(NamedTuple):
    system: str  # which may be empty
    user: str


class Rendered(NamedTuple):
    """A turn through the template, up to where the reply begins."""

    text: str
    user_end: int  # the user's words end at or before this character
    gap: str | None  # the spaces that the template puts before a reply; None if it cannot show one

    def reply(self, text: str, literal: bool = False) -> str:
        """Say how a reply that starts with this text goes on from `self.text`. It starts with no typed
        space.
        """
        if self.gap is None or not text:
            return text
        if not literal and text.strip(" "):
            text = text.lstrip(" ")
        return text if text[0].isspace() else self.gap + text


Render = Callable[[Sequence[Turn]], list[Rendered]]


def wrapping(turn: Turn, rendered: Rendered) -> str:
    """Return what the template has put round the two messages."""
    before, _, after = rendered.text[: rendered.user_end].rpartition(turn.user.strip() or "\0")
    return before.replace(turn.system.strip(), "", 1) + after + rendered.text[rendered.user_end :]


def check_not_wrapped(tokens: Tokens, turn: Turn, rendered: Rendered) -> None:
    around = wrapping(turn, rendered)
    for mark in sorted({*tokens.added_in(around), *_MARK.findall(around)}):
        if mark in turn.user or mark in turn.system:
            raise InputError(
                f"the prompt already has the chat template's {shown(mark)}, and would be wrapped a second "
                "time. Give the user's words alone, or remove `chat`."
            )


def encoded(tokens: Tokens, text: str, prepend_bos: bool | None) -> tuple[int, ...]:
    """Tokenize a text.

    With None, BOS is as the template has it. A BOS that also opens each message is left alone.
    """
    ids = tokens.encode(text)
    has_bos = ids[:1] == (tokens.bos,)
    if prepend_bos and not has_bos and tokens.bos is not None:
        return (tokens.bos, *ids)
    if prepend_bos is False and has_bos and tokens.bos not in ids[1:]:
        return ids[1:]
    return ids


def moved(tokens: Tokens, prompt: str, rendered: Rendered, text: str, index: int) -> int | None:
    """Return where the prompt's token `index` ends in `text`, its rendered turn with any prefill.

    It is counted back from the text's last token, which is -1, since a BOS may be added or taken off.
    """
    ends = tokens.ends(prompt)
    if index >= len(ends):
        return None
    if (start := rendered.text.rfind(prompt.strip(), 0, rendered.user_end)) < 0:
        raise InputError("the chat template rewrites the prompt, so its positions are lost. Remove them.")
    end, new_ends = start + ends[index] - (len(prompt) - len(prompt.lstrip())), tokens.ends(text)
    first = next(number for number, reached in enumerate(new_ends) if reached >= end)
    # The byte pieces of one character all end where it does. Keep the same one, counting from the last.
    later_pieces = ends[index + 1 :].count(ends[index])
    last = first + new_ends[first + 1 :].count(new_ends[first])
    return max(first, last - later_pieces) - len(new_ends)
