"""What a built-in task declares, and fitting its word lists to a tokenizer."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from circuitkit.errors import InputError
from circuitkit.prompts.tokens import Tokens


@dataclass(frozen=True)
class Drawn:
    name: str
    metric: str
    rows: Callable[[Tokens, random.Random], Iterator[dict[str, Any]]]  # prompt pairs without end
    robustness: tuple[str, ...] = ()  # an audit's other tasks, unless the study names its own
    generalization: tuple[str, ...] = ()
    unrelated: tuple[str, ...] = ()
    phrase: str = ""  # what a report calls it, if its name is not enough


def single_tokens(tokens: Tokens, words: str, at_least: int) -> list[str]:
    """Return the entries of `words` that are one token. In an entry such as `dog/dogs`, both forms must
    be.
    """
    usable = [entry for entry in words.split() if all(map(tokens.is_word, entry.split("/")))]
    if len(usable) < at_least:
        raise InputError(
            f"this tokenizer splits nearly all the task's words, such as {words.split()[0]!r}, into several "
            "tokens. Write prompts of your own for this model."
        )
    return usable
