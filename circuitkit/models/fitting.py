"""A graph's neurons and dictionaries, checked against a model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import is_unit
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.units import Dictionary, UnitSpace
from circuitkit.errors import InputError, at, shown
from circuitkit.models.card import Card
from circuitkit.models.dictionaries import Facts, facts_of
from circuitkit.models.locate import Located, repository_of

G = TypeVar("G", bound=Graph)
Warn = Callable[[str], None]


def with_units(graph: G, model: Located, card: Card, warn: Warn) -> G:
    """It then knows how many units each site has, and what is in each dictionary."""
    if graph.mlps_assumed and not card.shape.mlps:
        graph = replace(graph, background=())
    is_of_one_kind = graph.scores_edges or isinstance(graph.scores, ScoreTable)
    names = [*(graph.nodes or ()), *graph.background, *islice(graph.scores, 1 if is_of_one_kind else None)]
    if not (graph.dictionaries or any(map(is_unit, names))):
        return graph
    dictionaries, scores = checked(graph.dictionaries, model, card, warn), graph.scores
    if isinstance(scores, ScoreTable):
        scores = scores.over(UnitSpace.of(card.shape, card.d_mlp, dictionaries))
    return replace(graph, dictionaries=dictionaries, d_mlp=card.d_mlp, scores=scores)


def checked(
    dictionaries: Mapping[str, Dictionary], model: Located, card: Card, warn: Warn
) -> dict[str, Dictionary]:
    UnitSpace.of(card.shape, card.d_mlp, dictionaries)
    found = {}
    for site, dictionary in dictionaries.items():
        dictionary = dictionary.starting_at(Path.cwd())
        with at(f"the dictionary at `{site}` ({dictionary})"):
            facts = facts_of(dictionary)
            _check(facts, site, card)
            _check_model(facts.model, model, site, warn)
        found[site] = dictionary._replace(identity=facts.identity, width=facts.width)
    return found


def _check(facts: Facts, site: str, card: Card) -> None:
    if facts.site != site:
        raise InputError(f"it was trained at `{facts.site}`. List it there, or use one for `{site}`.")
    width = card.sizes["head_width"] if facts.writes == "Z" else card.d_model
    if (facts.d_in, facts.d_out) != (width, width):
        raise InputError(
            f"it reads {facts.d_in} and writes {facts.d_out} values, and the site has a width of {width}. "
            "Use one for this model."
        )


def _check_model(trained_on: str | None, model: Located, site: str, warn: Warn) -> None:
    """A folder's name does not say which model is in it."""
    if not trained_on:
        return
    ours, theirs = Path(model.source).name.casefold(), Path(repository_of(trained_on)).name.casefold()
    if ours == theirs:
        return
    if model.commit or (Path(model.source).is_dir() and Path(trained_on, "config.json").is_file()):
        raise InputError(f"it was trained on another model, {shown(trained_on)}. Use one for this model.")
    warn(f"The dictionary at `{site}` was trained on {shown(trained_on)}. Check that this is that model.")
