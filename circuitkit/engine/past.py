"""The key-value cache: what heads remember of a batch's earlier tokens while it is decoded."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Past:
    """It has a state for each time that a token's passes call on some heads.

    A circuit makes the same calls in the same order at every token. So the n-th call goes on from the n-th
    call of the token before, whether it is for the replacement run, a whole layer or a few heads' edges.
    """

    def __init__(self, n_positions: int) -> None:
        self.n_positions = n_positions  # that any prompt will reach
        self.shared: Any = None  # what a back end keeps for all the calls
        self._states: list[Any] = []
        self._n_calls, self._is_first = 0, True

    def next_token(self) -> None:
        if self._n_calls != len(self._states):
            raise RuntimeError("A token's passes left out some heads that earlier tokens' had run.")
        self._n_calls, self._is_first = 0, False

    def state(self, make: Callable[[], T]) -> T:
        """Return the state of the call at hand, which the caller changes in place."""
        if self._is_first:
            self._states.append(make())
        self._n_calls += 1
        return self._states[self._n_calls - 1]
