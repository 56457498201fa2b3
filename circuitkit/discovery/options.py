"""Discovery's options.

A study's entries, the command's flags and Python's arguments are all read from here.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from circuitkit.circuits.catalog import LEVELS
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.units import Dictionary, dictionaries_of, transcoders_of
from circuitkit.discovery import METHODS
from circuitkit.discovery.method import Method
from circuitkit.errors import InputError
from circuitkit.sections import Count, Many, Section, Text, Word, one_of

DEFAULT_METHOD = "eap-ig"
CIRCUIT_KEYS = ("start", "avoid")  # each names another circuit: one of the study, or else a file
USUAL_BACKGROUNDS = {"neuron": ["a*"], "expert": ["a*"], "feature": ["*"]}
SIZES = ("edges", "nodes", "sparsity", "threshold", "target")
Size = Annotated[int, Field(ge=0)]


def _flag(default: Any, metavar: str | None, text: str) -> Any:
    """Declare a key that is also a flag of `circuitkit discover`."""
    return Field(default, title=metavar, description=text)


class Selection(Section):
    """This says how circuits are taken from a scored graph."""

    edges: Many[Size] = _flag([], "N", "mark the top N edges by absolute score, pruned")
    nodes: Many[Size] = _flag([], "N", "mark the top N nodes, neurons, experts or features")
    sparsity: Many[Annotated[float, Field(ge=0, le=1)]] = _flag([], "S", "mark all but this share")
    threshold: Many[float] = _flag([], "T", "mark all that scores at least T; acdc drops what costs less")
    greedy: bool = _flag(False, None, "grow the circuit from the logits")
    absolute: bool = True  # whether scores rank by their size, whatever their sign
    background: Many[Text] = []  # kept, but no part of the claim, nor of the size

    @property
    def picks(self) -> list[tuple[str, float]]:
        return [(kind, amount) for kind in SIZES for amount in getattr(self, kind, ())]

    @property
    def kept_beside(self) -> list[str]:
        """Return the background that it adds."""
        return self.background

    def with_background(self, graph: Graph) -> Graph:
        """It adds to a background that the graph states, and replaces one that is only assumed."""
        if graph.mlps_assumed and "background" in self.model_fields_set:
            return replace(graph, background=self.kept_beside, mlps_assumed=False)
        return (
            replace(graph, background=[*graph.background, *self.kept_beside]) if self.kept_beside else graph
        )

    def select(self, graph: Graph, kind: str, amount: float) -> Graph:
        graph = self.with_background(graph)
        if kind == "sparsity":
            return graph.sparsify(amount, self.absolute)
        if kind == "threshold":
            return graph.threshold(amount, self.absolute)
        if graph.scores and graph.scores_edges != (kind == "edges"):
            other = "edges" if graph.scores_edges else "nodes"
            raise InputError(f"this graph scores {other}. Select with `{other}`, not `{kind}`.")
        return (graph.greedy if self.greedy else graph.top_n)(int(amount), self.absolute)


def pick_name(base: str, kind: str, amount: float) -> str:
    return f"{base}-{amount}" if kind in ("edges", "nodes") else f"{base}-{kind}-{amount:g}"


def _methods_fields() -> dict[str, Any]:
    """An entry has a key for every method's every option. It is None unless it is given."""
    every = [pair for method in METHODS.values() for pair in method.options.items()]
    helps = {key: "; ".join({x.help: None for name, x in every if name == key}) for key, _ in every}
    return {key: (option.type | None, _flag(None, option.metavar, helps[key])) for key, option in every}  # type: ignore[operator]


if TYPE_CHECKING:

    class _WithMethodsOptions(Selection):
        """The options that planning must know."""

        start: str | None = None
        avoid: str | None = None
        objective: str | None = None
        intervention: str | None = None
        against: str | None = None
        steps: int | None = None

else:
    _WithMethodsOptions = create_model("MethodsOptions", __base__=Selection, **_methods_fields())


def _dictionaries(given: Any) -> Any:
    """The command line has them as one text."""
    if isinstance(given, str) and "=" in given:
        given = dict(pair.partition("=")[::2] for pair in re.split(r",(?=\s*[\w-]+=)", given))
    return {site: dictionary.as_data() for site, dictionary in dictionaries_of(given).items()}


def _transcoders(given: Any) -> Any:
    if given is None:
        return None
    [one] = transcoders_of(given).values()
    return {"path": str(one), "other_model": True} if one.other_model else str(one)


class Options(_WithMethodsOptions):
    discover: Annotated[Word[str], one_of("method", METHODS)] | None = None
    target: Many[Annotated[float, Field(gt=0, le=1)]] = _flag(
        [], "F", "mark a small circuit that reaches F under patching"
    )
    level: Annotated[Word[str], one_of("level", LEVELS)] | None = _flag(
        None, "LEVEL", "what to score: edge (the default; node for exact), node, neuron, expert or feature"
    )
    positions: bool = _flag(False, None, "score each at each position")
    dictionaries: Annotated[dict[str, str | dict[str, str | bool]], BeforeValidator(_dictionaries)] = _flag(
        {}, "SITE=FOLDER,...", "for the level feature"
    )
    transcoders: Annotated[str | dict[str, str | bool] | None, BeforeValidator(_transcoders)] = _flag(
        None, "NAME", "circuit-tracer's folder or hub name, as the dictionaries of every MLP"
    )
    n_examples: Count | None = _flag(None, "N", "how many to use (default: the study's)")
    held_out: bool = True

    @property
    def method(self) -> Method:
        assert self.discover
        return METHODS[self.discover]

    @property
    def own_options(self) -> dict[str, Any]:
        """Return the method's options, with their defaults filled in."""
        given = {key: getattr(self, key) for key in self.method.options}
        return {key: self.method.options[key].default if x is None else x for key, x in given.items()}

    @property
    def given_dictionaries(self) -> dict[str, Dictionary]:
        return dictionaries_of(self.dictionaries) | (
            transcoders_of(self.transcoders) if self.transcoders else {}
        )

    @property
    def other_circuit(self) -> str | None:
        return self.start or self.avoid

    @property
    def mask_sizes(self) -> list[int]:
        """Return the sizes that a mask is trained for. If another kind of pick needs all, there are none."""
        if self.sparsity or self.threshold or self.target:
            return []
        return sorted({*self.edges, *self.nodes} - {0})

    @property
    def marks_circuit(self) -> bool:
        return bool(self.picks or (self.discover and self.method.finds_direction))

    @property
    def found_level(self) -> str:
        implied = "node" if self.nodes else "edge" if self.edges else None
        implied = "feature" if self.dictionaries or self.transcoders else implied
        return self.level or implied or self.method.levels[0]

    @property
    def finds_nodes(self) -> bool:
        """Say whether it finds nodes, or units, which belong to node circuits."""
        return self.found_level != "edge"

    @property
    def kept_beside(self) -> list[str]:
        if self.discover and "background" not in self.model_fields_set:
            return USUAL_BACKGROUNDS.get(self.found_level, [])
        return self.background

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.greedy and not (self.edges or self.target):
            raise InputError("`greedy` grows a circuit to a number of `edges` or a `target`. Give one.")
        if self.discover is None:
            return self
        for key in {key for method in METHODS.values() for key in method.options} - {*self.method.options}:
            if getattr(self, key) is not None:
                *others, last = (name for name, method in METHODS.items() if key in method.options)
                takers = f"{', '.join(others)} and {last} take" if others else f"{last} takes"
                raise InputError(f"only {takers} `{key}`. Remove it.")
        of_parts = (*Selection.model_fields, "target", "level", "positions", "dictionaries", "transcoders")
        for key in of_parts if self.method.finds_direction else ():
            if getattr(self, key) != Options.model_fields[key].default:
                raise InputError(f"`{self.discover}` finds a direction, and takes no `{key}`. Remove it.")
        if (goal := self.method.goal) and (self.greedy or {kind for kind, _ in self.picks} != {goal}):
            raise InputError(f"`{self.discover}` searches with a `{goal}`. Give one, and no other size.")
        if self.method.goal and not self.absolute:
            raise InputError(f"`{self.discover}` searches, and ranks no scores. Remove `absolute`.")
        if self.method.goal and self.background:
            raise InputError(f"`{self.discover}` tries every edge, and takes no `background`. Remove it.")
        for key, value in self.own_options.items():
            if value is None:
                raise InputError(f"`{self.discover}` needs `{key}`. Give it.")
        if self.found_level not in self.method.levels:
            levels = " and ".join(f"{level}s" for level in self.method.levels)
            raise InputError(f"`{self.discover}` scores {levels} only. Use another method.")
        if self.positions and not self.method.gradients:
            raise InputError(f"`{self.discover}` takes no `positions`. Use a method with gradients.")
        if bool(self.given_dictionaries) != (self.found_level == "feature"):
            raise InputError(
                "the level `feature` and `dictionaries` go together. Give both, or neither. `transcoders` "
                "count as dictionaries."
            )
        if (self.edges or self.greedy) if self.finds_nodes else self.nodes:
            raise InputError(
                "`edges` and `greedy` go with level `edge`, and `nodes` with the other levels. Use one."
            )
        return self
