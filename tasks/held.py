"""Passing our objects through Prefect, which would otherwise walk, copy and serialise every field."""

from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


class Held(Generic[T]):
    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value
