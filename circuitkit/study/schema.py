"""The keys of a study. One schema serves study files, the command line and Python."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from circuitkit.discovery.options import Options, Selection
from circuitkit.errors import InputError, shown
from circuitkit.interventions import INTERVENTIONS, USUAL
from circuitkit.prompts.columns import check_mapping
from circuitkit.prompts.table import column_name
from circuitkit.sections import Count, Many, Section, Text, Word, one_of, word
from circuitkit.store.statistics import DEGENERATE_BELOW

InterventionName = Annotated[Word[str], one_of("intervention", INTERVENTIONS)]


def _dtype(value: Any) -> Any:
    name = word(str(value)).removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16"}.get(name, name)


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


class CircuitEntry(Options):
    short = "path"
    path: Text | None = None
    name: Text | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.discover is None):
            raise InputError("give either `path` or `discover`.")
        for key in self.model_fields_set & Options.model_fields.keys() if self.path else ():
            if key not in Selection.model_fields:
                raise InputError(f"`{key}` belongs with `discover`. Remove it.")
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
    interventions: Annotated[Many[InterventionName], Field(min_length=1)] = list(USUAL)
    mean: MeanSet = MeanSet()
    n_examples: Count | None = None
    seed: int = 0
    store: Text = "results"
    controls: Controls | None = None
    knockouts: bool = False
    curves: bool = False
    degenerate_below: Annotated[float, Field(ge=0)] = DEGENERATE_BELOW
    memory_mb: Annotated[int, Field(ge=1)] | None = None
