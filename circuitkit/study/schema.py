"""The keys of a study. One schema serves study files, the command line and Python."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from circuitkit.errors import InputError, choices, shown
from circuitkit.prompts.columns import check_mapping
from circuitkit.prompts.table import column_name

INTERVENTIONS = ("patching", "zero", "mean", "mean-positional")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
T = TypeVar("T")
S = TypeVar("S", bound="Section")


def _word(value: Any) -> Any:
    return value.strip().casefold().replace("_", "-") if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    name = _word(str(value)).removeprefix("torch.")
    return _DTYPES.get(name, name)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and "\0" in value:
        raise InputError("this has a NUL character. Remove it.")
    return value


Word = Annotated[T, BeforeValidator(_word)]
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


class ModelEntry(Section):
    short = "name"
    name: Text
    revision: Many[Text] = []
    dtype: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_dtype)] = "float32"
    process_weights: bool = True
    prepend_bos: bool = True


class TaskEntry(Section):
    short = "path"
    path: Text | None = None
    name: Text | None = None
    metric: Text | None = None
    lower_is_better: bool | None = None
    columns: dict[str, Text] = {}
    encoding: Text = "utf-8"
    literal_answers: bool = False

    @field_validator("columns")
    @classmethod
    def _roles(cls, mapping: dict[str, str]) -> dict[str, str]:
        mapping = {column_name(role): column for role, column in mapping.items()}
        check_mapping(mapping)
        return mapping

    @field_validator("encoding")
    @classmethod
    def _codec(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise InputError(
                f"unknown encoding {shown(name)}. Use one such as utf-8, cp1252 or utf-16."
            ) from None
        return codecs.lookup(name).name


class Selection(Section):
    """How circuits are taken from a scored graph."""

    edges: Many[Size] = []
    nodes: Many[Size] = []
    sparsity: Many[Annotated[float, Field(ge=0, le=1)]] = []
    threshold: Many[float] = []
    target: Many[Annotated[float, Field(gt=0, le=1)]] = []
    greedy: bool = False

    @property
    def picks(self) -> list[tuple[str, float]]:
        kinds = ("edges", "nodes", "sparsity", "threshold", "target")
        return [(kind, amount) for kind in kinds for amount in getattr(self, kind)]


class CircuitEntry(Selection):
    short = "path"
    path: Text | None = None
    name: Text | None = None
    discover: Word[Literal["eap", "eap-ig", "exact"]] | None = None
    level: Word[Literal["edge", "node"]] | None = None
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    n_examples: Count | None = None
    held_out: bool = True

    @property
    def finds_nodes(self) -> bool:
        return self.level == "node" if self.level else self.discover == "exact" or bool(self.nodes)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.discover is None):
            raise InputError("give either `path` or `discover`.")
        if self.greedy and not (self.edges or self.target):
            raise InputError("`greedy` grows a circuit to a number of `edges` or a `target`. Give one.")
        if self.path:
            for key in self.model_fields_set & {"level", "steps", "n_examples", "held_out", "target"}:
                raise InputError(f"`{key}` belongs with `discover`. Remove it.")
        elif self.steps and self.discover != "eap-ig":
            raise InputError("only eap-ig takes `steps`. Remove it.")
        elif self.discover == "exact" and (self.edges or self.level == "edge"):
            raise InputError("`exact` scores nodes, not edges. Use `nodes`, or the method eap-ig.")
        elif (self.edges or self.greedy) if self.finds_nodes else self.nodes:
            raise InputError(
                "`edges` and `greedy` go with level `edge`, and `nodes` with level `node`. Use one."
            )
        return self


class MeanSet(Section):
    over: Word[Literal["clean", "corrupt"]] = "clean"
    group_by: Text | None = None
    path: Text | None = None


class Controls(Section):
    random: Annotated[int, Field(ge=0, le=10_000)]


class Study(Section):
    model: Annotated[Many[ModelEntry], Field(min_length=1)]
    task: Annotated[Many[TaskEntry], Field(min_length=1)]
    circuits: Many[CircuitEntry] = []
    interventions: Annotated[
        Many[Word[Literal["patching", "zero", "mean", "mean-positional"]]], Field(min_length=1)
    ] = ["patching", "zero", "mean", "mean-positional"]
    mean: MeanSet = MeanSet()
    n_examples: Count | None = None
    seed: int = 0
    store: Text = "results"
    controls: Controls | None = None
    knockouts: bool = False
    curves: bool = False
    degenerate_below: Annotated[float, Field(ge=0)] = 1e-6
    memory_mb: Annotated[int, Field(ge=1)] | None = None


def validate(section: type[S], data: Any) -> S:
    """A section from plain data, or an InputError that names the key."""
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
    """`circuits[2].edges`, with no index where the user wrote no list."""
    path = ""
    for step in location:
        if isinstance(step, str):
            path += f".{step}"
            data = data.get(step) if isinstance(data, Mapping) else None
        elif isinstance(data, list | tuple):
            path, data = f"{path}[{step}]", data[step]
    return path.lstrip(".")
