"""The answers of a metric that reads one token, which must be able to tell them apart."""

from collections.abc import Sequence

from circuitkit.errors import InputError
from circuitkit.prompts.answers import Spelling
from circuitkit.prompts.tokens import Tokens

_LONE_SPACE = (
    "This tokenizer keeps that space apart from the answer. Score whole answers with `answer_logprob_diff`, "
    "end the prompts with the space, or set `task.literal_answers` if the text has none."
)


def first_tokens(
    tokens: Tokens, right: Sequence[Spelling], wrong: Sequence[Spelling]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    correct, incorrect = (tuple(spelling.tokens[0] for spelling in side) for side in (right, wrong))
    for spelling in (*right, *wrong):
        _check(tokens, spelling, shared=spelling.tokens[0] in correct and spelling.tokens[0] in incorrect)
    return correct, incorrect


def begin_with_stray_space(tokens: Tokens, right: Sequence[Spelling], wrong: Sequence[Spelling]) -> bool:
    """Say whether both answers begin as they do in a file that has a space after each separator."""
    if not (right and wrong and right[0].tokens[0] == wrong[0].tokens[0] and len(right[0].tokens) > 1):
        return False
    first, second = map(tokens.text, right[0].tokens[:2])
    return first == ' "' or (first == " " and second.startswith(" "))


def _check(tokens: Tokens, answer: Spelling, shared: bool) -> None:
    """`shared` is whether a correct and an incorrect answer both begin with its first token."""
    if not (shared or answer.space_added):
        return
    first = tokens.text(answer.tokens[0])
    if answer.space_added and first.isspace():
        raise InputError(f"an answer's first token, which is scored, is the space that we add. {_LONE_SPACE}")
    if not shared:
        return
    if first.isspace() and len(answer.tokens) > 1 and tokens.text(answer.tokens[1]).isdigit():
        raise InputError(
            f"both answers begin with a space, and only the first token is scored. {_LONE_SPACE}"
        )
    if not first.strip(' "'):
        raise InputError(
            f"both answers begin with {first!r}, as they do when a space follows each separator. Remove "
            "the spaces that are not data. If they are, set `task.metric: answer_logprob_diff`."
        )
    added = " We added its space, which `task.literal_answers` turns off." if answer.space_added else ""
    raise InputError(
        f"a correct and an incorrect answer begin with the same token, {first!r}, and only the first "
        f"token is scored.{added} Use answers that begin differently, or the metric "
        "`answer_logprob_diff` or `answer_logprob`, which score them whole."
    )
