"""Which token of a corrupt prompt stands in for each token of a clean prompt of another length."""

from collections.abc import Sequence


def counterparts(clean: Sequence[int], corrupt: Sequence[int]) -> tuple[int, ...]:
    """For each clean token, return an index into `corrupt`. The last token always pairs with the last.

    The shared start pairs up token for token. The rest pairs up from the end, so the shared end does too, and
    a word's last token meets the other word's last. Where the clean stretch between the two is the longer,
    its first tokens all take the first token of the corrupt stretch; if that is empty, the token before it.
    """
    most = min(len(clean), len(corrupt))
    start = 0
    while start < most - 1 and clean[start] == corrupt[start]:
        start += 1
    end = 0
    while start + end < most and clean[-1 - end] == corrupt[-1 - end]:
        end += 1
    stretch_is_empty = start + end == len(corrupt)
    first = max(start - 1, 0) if stretch_is_empty else start
    shift = len(corrupt) - len(clean)
    return (*range(start), *(max(index + shift, first) for index in range(start, len(clean))))
