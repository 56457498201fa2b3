"""Fitting a task's word lists to a tokenizer."""

from circuitkit.errors import InputError
from circuitkit.prompts.tokens import Tokens


def single_tokens(tokens: Tokens, words: str, at_least: int) -> list[str]:
    """The entries of `words` that are one token. In an entry such as `dog/dogs`, both forms must be."""
    usable = [entry for entry in words.split() if all(map(tokens.is_word, entry.split("/")))]
    if len(usable) < at_least:
        raise InputError(
            f"this tokenizer splits nearly all the task's words, such as {words.split()[0]!r}, into several "
            "tokens. Write prompts of your own for this model."
        )
    return usable
