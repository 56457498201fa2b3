"""The keys of a study. One schema serves study files, the command line and Python."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    FiniteFloat,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from circuitkit.analyses import ANALYSES
from circuitkit.audit import AUDIT
from circuitkit.audit.subject import GREEDY_RUNS, SEARCH_EXAMPLES
from circuitkit.circuits.attribution_graphs import Reading
from circuitkit.discovery.options import Options, Selection
from circuitkit.errors import InputError, shown
from circuitkit.interventions import INTERVENTIONS, USUAL
from circuitkit.interventions.intervention import DRAWS
from circuitkit.interventions.steering import STEER, steering_name
from circuitkit.models.placement import MAIN, Limits
from circuitkit.prompts.columns import check_mapping
from circuitkit.prompts.table import column_name
from circuitkit.sections import Count, Many, Section, Text, Word, one_of, word
from circuitkit.statistics import DEGENERATE_BELOW

MAPS = ("stream", "heads", "mlps", "experts")
InterventionName = Annotated[Word[str], one_of("intervention", INTERVENTIONS)]
USUAL_CONTROLS = 10  # of a study that discovers a direction or has an attribution graph, unless it says
_STRENGTHS = TypeAdapter(Annotated[Many[FiniteFloat], Field(min_length=1, max_length=100)])


def intervention_names(given: Any) -> list[Any]:
    """Spell out `{steer: [-1, 0.5]}` and `steer +1.0` as one intervention for each strength."""
    names = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if isinstance(entry, str) and word(entry).startswith(STEER):
            entry = {STEER: word(entry).removeprefix(STEER).strip(" :")}
        if not isinstance(entry, Mapping):
            names.append(entry)
            continue
        try:
            [strengths] = [entry[key] for key in entry if word(key) == STEER and len(entry) == 1]
            names += map(steering_name, _STRENGTHS.validate_python(strengths))
        except ValueError:
            raise InputError("steering takes from 1 to 100 strengths. Write `{steer: [-1, 0.5]}`.") from None
    return names


def _dtype(value: Any) -> Any:
    name = word(str(value)).removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16"}.get(name, name)


def _template_argument(value: Any) -> Any:
    """A study file's scalars arrive as text."""
    if isinstance(value, str) and value.casefold() in ("true", "false"):
        return value.casefold() == "true"
    return int(value) if isinstance(value, str) and value.isdecimal() else value


TemplateArguments = dict[str, Annotated[StrictBool | StrictInt | str, BeforeValidator(_template_argument)]]


def _chat(value: Any) -> Any:
    kind: Any = TemplateArguments if isinstance(value, Mapping) else bool
    try:
        return TypeAdapter(kind).validate_python(value) if value != {} else True
    except ValidationError:
        raise InputError(
            f"{shown(value)} cannot be used. Write true, or the template's arguments, each a word, a whole "
            "number, true or false: {enable_thinking: false}."
        ) from None


def _memory_limits(value: Any) -> Any:
    """Read one size, or one for each place, as transformers takes them: {0: 40GB, cpu: 100GiB}."""
    limits = {}
    for key, size in (value if isinstance(value, Mapping) else {MAIN: value}).items():
        place = re.sub(r"^(cuda:)?(?=[0-9]+$)", "cuda:", word(str(key)))
        if place in limits or not re.fullmatch(rf"cuda:[0-9]{{1,3}}|cpu|disk|{MAIN}", place):
            raise InputError(f"{shown(key)} is no place, or is there twice. Use a GPU's number, cpu or disk.")
        try:
            limits[place] = int(TypeAdapter(ByteSize).validate_python(size))
        except ValidationError:
            raise InputError(f"{shown(size)} is not a size. Write one such as 10GB or 500MiB.") from None
    return limits


class ModelEntry(Section):
    short = "name"
    name: Text
    revision: Many[Text] = []
    dtype: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_dtype)] = "float32"
    backend: Word[Literal["auto", "fast", "general"]] = "auto"
    process_weights: bool = True
    prepend_bos: bool = True
    chat: Annotated[bool | dict[str, bool | int | str], BeforeValidator(_chat)] = False
    device_map: Word[Literal["auto"]] | None = None
    max_memory: Annotated[dict[str, int], BeforeValidator(_memory_limits)] = {}
    trust_remote_code: bool = False

    @property
    def limits(self) -> Limits | None:
        """Return the bytes of weights that each place may have, or None if the model is on one device."""
        return tuple(self.max_memory.items()) if self.device_map or self.max_memory else None

    @property
    def bos(self) -> bool | None:
        """Say whether prompts start with BOS. None leaves it to the chat template."""
        return None if self.chat and "prepend_bos" not in self.model_fields_set else self.prepend_bos


class Generate(Section):
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000)] = 32
    temperature: Annotated[float, Field(ge=0, le=100)] = 0


def _switch(value: Any) -> Any:
    """`true` stands for a section with its defaults."""
    return (
        {"true": {}, "false": None}.get(str(value).casefold(), value)
        if isinstance(value, str | bool)
        else value
    )


class TaskEntry(Section):
    short = "path"
    path: Text | None = None
    name: Text | None = None
    metric: Text | None = None
    lower_is_better: bool | None = None
    columns: dict[str, Text] = {}
    encoding: Text = "utf-8"
    literal_answers: bool = False
    align: bool = True
    generate: Annotated[Generate | None, BeforeValidator(_switch)] = None
    pattern: Text | None = None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"this is no regular expression: {error}. Correct it.") from None
        return pattern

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


class RelatedTaskEntry(TaskEntry):
    circuit: Text | None = None  # that task's own, to set the audited one against


class CircuitEntry(Options):
    short = "path"
    path: Text | None = None
    name: Text | None = None

    base: Text | None = None  # another circuit of the study, which this one edits
    remove: Many[Text] = []
    add: Many[Text] = []

    pinned: bool | None = None  # of an attribution graph: whether only its pinned nodes are kept
    pins: Text | None = None  # its URL on Neuronpedia

    @property
    def reading(self) -> Reading:
        """Return what it asks of an attribution graph, whose positions are kept unless it says otherwise."""
        return Reading(
            self.pinned, self.pins, self.positions if "positions" in self.model_fields_set else None
        )

    @property
    def edit_name(self) -> str:
        return self.name or f"{self.base}-edited"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.path, self.discover, self.base)) != 1:
            raise InputError("give either `path`, `discover` or `base`.")
        if bool(self.base) != bool(self.remove or self.add):
            raise InputError("an edit has a `base`, and something to `remove` or `add`. Give both.")
        for_files = {*Selection.model_fields, "held_out", "transcoders", "positions"} if self.path else set()
        if not self.path and (self.pins or self.pinned is not None):
            raise InputError(
                "`pinned` and `pins` belong with the `path` of an attribution graph. Remove them."
            )
        misplaced = sorted(self.model_fields_set & Options.model_fields.keys() - for_files)
        if self.path and not self.absolute and not self.picks:
            raise InputError("`absolute` is for selecting from scores. Give a size, or remove it.")
        if misplaced and not self.discover:
            raise InputError(f"`{misplaced[0]}` belongs with `discover`. Remove it.")
        return self


class Split(Section):
    """Discovery draws its rows of a file by a seeded hash of each. Unshuffled, it takes the first rows."""

    shuffle: bool = True
    column: Text | None = None
    n_examples: Count | None = None  # for discovery, unless its entry says


class Expectation(Section):
    name: Text | None = None
    min_faithfulness: float | None = None
    max_drop: Annotated[float, Field(ge=0)] | None = None
    sql: Annotated[str, Field(min_length=1)] | None = None
    model: Text | None = None
    task: Text | None = None
    circuit: Text | None = None
    intervention: Word[str] | None = None

    @property
    def label(self) -> str:
        if self.name or self.sql:
            return self.name or " ".join((self.sql or "").split())
        return (
            f"max_drop {self.max_drop:g}"
            if self.min_faithfulness is None
            else f"min_faithfulness {self.min_faithfulness:g}"
        )

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if sum(rule is not None for rule in (self.min_faithfulness, self.max_drop, self.sql)) != 1:
            raise InputError("give one of `min_faithfulness`, `max_drop` and `sql`.")
        if self.sql and self.model_fields_set - {"name", "sql"}:
            raise InputError("`sql` takes no filters. Put them in its WHERE.")
        return self


class MeanSet(Section):
    over: Word[Literal["clean", "corrupt"]] = "clean"
    group_by: Text | None = None
    path: Text | None = None
    align: Word[Literal["start", "end"]] = "end"
    draws: Annotated[int, Field(ge=1, le=1000)] = DRAWS


class Controls(Section):
    random: Annotated[int, Field(ge=0, le=10_000)]


class Screen(Section):
    above: FiniteFloat | None = None  # the F that each circuit is to be placed above or below
    best: Count | None = None  # how many circuits are sought, of those nearest to an F of 1

    @model_validator(mode="after")
    def _one_question(self) -> Self:
        if (self.above is None) == (self.best is None):
            raise InputError("give either `above` or `best`.")
        return self


_KEYS_OF_TESTS = {
    "n_stability_runs": ["stability"],
    "n_search_examples": ["completeness", "baselines"],
    "n_greedy_runs": ["completeness"],
}


class Study(Section):
    name: Text | None = None  # in the store; by default the file's stem
    model: Annotated[Many[ModelEntry], Field(min_length=1)]
    task: Annotated[Many[TaskEntry], Field(min_length=1)]
    circuits: Many[CircuitEntry] = []
    interventions: Annotated[
        list[InterventionName], BeforeValidator(intervention_names), Field(min_length=1)
    ] = list(USUAL)
    mean: MeanSet = MeanSet()
    n_examples: Count | None = None
    seed: int = 0
    store: Text = "results"
    screen: Screen | None = None
    controls: Controls | None = None
    knockouts: bool = False
    additions: bool = False
    curves: bool = False
    maps: Many[Annotated[Word[str], one_of("map", MAPS)]] = []
    map_tokens: Text = "differing"  # or all, none, or a range
    paths: Many[Text] = []
    attention: bool = False
    side_effects: Text | None = None
    audit: Many[Annotated[Word[str], one_of("test", ["all", *AUDIT])]] = []
    robustness: Many[TaskEntry] = []
    generalization: Many[RelatedTaskEntry] = []
    unrelated: Many[TaskEntry] = []
    n_stability_runs: Annotated[int, Field(ge=2, le=100)] = 5
    n_search_examples: Count = SEARCH_EXAMPLES
    n_greedy_runs: Annotated[int, Field(ge=0, le=100)] = GREEDY_RUNS
    split: Split = Split()
    held_out: bool = False
    expect: Many[Expectation] = []
    degenerate_below: Annotated[float, Field(ge=0)] = DEGENERATE_BELOW
    memory_mb: Annotated[int, Field(ge=1)] | None = None

    @property
    def analyses(self) -> list[str]:
        return [name for name in ANALYSES if getattr(self, name)]

    @property
    def tests(self) -> list[str]:
        """Return the audit's tests that it names, or lists tasks for."""
        named = AUDIT if "all" in self.audit else self.audit
        return [
            name for name, test in AUDIT.items() if name in named or getattr(self, test.tasks_key or "", None)
        ]

    @property
    def n_random(self) -> int:
        return self.controls.random if self.controls else 0

    def needs(self, what: str) -> bool:
        return any(what in AUDIT[name].needs for name in self.tests)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, users in _KEYS_OF_TESTS.items():
            if key in self.model_fields_set and not set(users) & set(self.tests):
                raise InputError(
                    f"`{key}` is for the test `{'` or `'.join(users)}`. Add that to `audit`, or remove this."
                )
        if self.map_tokens != Study.model_fields["map_tokens"].default and not self.maps:
            raise InputError("`map_tokens` is for `maps`. Ask for a map, or remove this.")
        if self.held_out and not all(entry.held_out for entry in self.circuits):
            raise InputError("the study has `held_out: true`, and an entry `held_out: false`. Remove one.")
        return self
