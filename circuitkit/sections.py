"""Sections of keys, as a study file, the command line or Python gives them, and errors that name the key."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from circuitkit.errors import InputError, choices, shown
from circuitkit.prompts.table import column_name

T = TypeVar("T")
S = TypeVar("S", bound="Section")


def word(value: Any) -> Any:
    return value.strip().casefold().replace("_", "-") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and "\0" in value:
        raise InputError("this has a NUL character. Remove it.")
    return value


def one_of(what: str, known: Iterable[str]) -> AfterValidator:
    """Make a validator for a name in a registry."""

    def check(name: str) -> str:
        if name not in known:
            raise InputError(f"unknown {what} {shown(name)}. {choices(name, known)}")
        return name

    return AfterValidator(check)


Word = Annotated[T, BeforeValidator(word)]
Many = Annotated[list[T], BeforeValidator(_listed)]
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1, max_length=4096)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Size = Annotated[int, Field(ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    short: ClassVar[str | None] = None  # the key that a bare value stands for

    @model_validator(mode="before")
    @classmethod
    def _keys(cls, data: Any) -> Any:
        if cls.short and isinstance(data, str | os.PathLike):
            return {cls.short: data}
        if not isinstance(data, Mapping):
            return data
        fields = {column_name(key): value for key, value in data.items()}
        if len(fields) < len(data):
            raise InputError("two keys differ only in letter case. Keep one.")
        for key in fields:
            if key not in cls.model_fields:
                raise InputError(f"unknown key {shown(key)}. {choices(key, cls.model_fields)}")
        return {key: value for key, value in fields.items() if value is not None}


def validate(section: type[S], data: Any) -> S:
    """Build a section from plain data, or raise an InputError that names the key."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
    path = _path(first["loc"], data)
    if first["type"] == "missing":
        raise InputError(f"the key `{path}` is missing. Add it.")
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] in ("model_type", "dict_type"):
        problem = f"{shown(first['input'])} has no keys. Write `key: value` pairs here."
    else:
        problem = f"{shown(first['input'])} cannot be used. {first['msg'].replace('Input', 'It')}."
    raise InputError(f"`{path}`: {problem}" if path else problem)


def _path(location: tuple[int | str, ...], data: Any) -> str:
    """Write a path such as `circuits[2].edges`, with no index where the user wrote no list."""
    path = ""
    for step in location:
        if isinstance(step, str):
            path += f".{step}"
            data = data.get(step) if isinstance(data, Mapping) else None
        elif isinstance(data, list | tuple):
            path, data = f"{path}[{step}]", data[step]
    return path.lstrip(".")
