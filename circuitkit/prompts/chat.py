"""A prompt as a user's turn in a chat, and where its words then are."""

from collections.abc import Callable, Sequence

from circuitkit.errors import InputError
from circuitkit.prompts.tokens import Tokens

Turn = tuple[str, str]  # the system message, which may be empty, and the user's
Render = Callable[[Sequence[Turn]], list[str]]
ROLES = ("system", "prefill")


def moved(tokens: Tokens, prompt: str, turn: str, prefill: str, index: int) -> int | None:
    """Where the prompt's token `index` ends, among the tokens of its turn. Neither counts BOS."""
    ends, turn = tokens.ends(prompt), tokens.without_bos(turn)
    if index >= len(ends):
        return None
    if (start := turn.rfind(prompt.strip())) < 0:
        raise InputError("the chat template rewrites the prompt, so its positions are lost. Remove them.")
    end = start + ends[index] - (len(prompt) - len(prompt.lstrip()))
    return next(number for number, reached in enumerate(tokens.ends(turn + prefill)) if reached >= end)
