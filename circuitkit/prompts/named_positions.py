"""Which token a `pos_<name>` cell names, and `diff`, the position of a task that names none."""

import re
from collections.abc import Sequence

from circuitkit.errors import InputError, shown
from circuitkit.prompts.columns import whole_number
from circuitkit.prompts.table import Cell, is_blank
from circuitkit.prompts.tokens import Tokens

DIFF = "diff"


def token_index(cell: Cell, tokens: Tokens, prompt: str, n_tokens: int) -> int:
    """The cell holds an index from the start, a negative one from the end, or a text to find in the prompt.

    The prompt, its `n_tokens` and the index leave BOS out. An error's message follows the column's name.
    """
    if not isinstance(cell, str) or is_blank(cell):
        raise InputError(f"is {shown(cell)}. Give a token index, counting from 0, or the text to find.")
    if (index := whole_number(cell)) is not None:
        return index
    if cell.strip().startswith(("-", "\N{MINUS SIGN}")) and (back := whole_number(cell.strip()[1:])):
        if back > n_tokens:
            raise InputError(f"is -{back}, and the prompt has {n_tokens} tokens. The last one is -1.")
        return n_tokens - back
    end, ends = _end_of(cell.strip(), prompt), tokens.ends(prompt)
    reached = next((token_end for token_end in ends if token_end >= end), None)
    if reached is None or len(ends) != n_tokens:
        raise InputError(f"is {shown(cell)}, which cannot be placed among these tokens. Give a token index.")
    # The byte pieces of one character all end where it does.
    return max(index for index, token_end in enumerate(ends) if token_end == reached)


def _end_of(text: str, prompt: str) -> int:
    """A whole word counts before a part of one, so that `Mali` is not found in `Malicious`."""
    as_word = re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", prompt)
    matches = list(as_word) or list(re.finditer(re.escape(text), prompt))
    if not matches:
        raise InputError(f"is {shown(text)}, which is not in the clean prompt. Correct it, or give an index.")
    if len(matches) > 1:
        raise InputError(
            f"is {shown(text)}, which the clean prompt has {len(matches)} times. Add the words before it, "
            "or give a token index."
        )
    return matches[0].end()


def last_difference(clean: Sequence[int], corrupt: Sequence[int]) -> int | None:
    """Return the index in `clean` of the last token at which the two differ, with their ends lined up."""
    for back in range(1, len(clean) + 1):
        if back > len(corrupt) or clean[-back] != corrupt[-back]:
            return len(clean) - back
    return None if len(clean) == len(corrupt) else 0
