"""Passing our objects through Prefect, which would otherwise walk, copy and serialise every field."""

from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


class Held(Generic[T]):
    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value


class HeldHere(Held[T]):
    """For a flow's argument, which Prefect would send to the workers with every task. They get None."""

    def __reduce__(self) -> tuple[type[Held[None]], tuple[None]]:
        return Held, (None,)
