"""A graph's neurons and dictionaries, checked against a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from circuitkit.circuits.background import numbered
from circuitkit.circuits.graph import G, space_of, spelled_for
from circuitkit.circuits.names import is_unit
from circuitkit.circuits.score_table import ScoreTable
from circuitkit.circuits.traced import Traced
from circuitkit.circuits.units import Dictionary, UnitSite, UnitSpace, at_each_site
from circuitkit.errors import InputError, at, shown
from circuitkit.models.card import Card, Processing
from circuitkit.models.dictionaries import facts_of
from circuitkit.models.dictionary_sites import Facts
from circuitkit.models.locate import is_known_model, repository_of
from circuitkit.models.transcoder_files import config_of, is_transcoders

Warn = Callable[[str], None]


def with_units(graph: G, model_names: Sequence[str], card: Card, warn: Warn) -> G:
    """The graph then knows how many units each site has, and what is in each dictionary."""
    graph = spelled_for(graph, card.shape)
    if graph.traced:
        _check_traced(graph.traced, graph.dictionaries, model_names, card)
    if graph.mlps_assumed and not card.shape.mlps:
        graph = replace(graph, background=())
    is_of_one_kind = graph.scores_edges or isinstance(graph.scores, ScoreTable)
    names = [*(graph.nodes or ()), *graph.background, *islice(graph.scores, 1 if is_of_one_kind else None)]
    if not (graph.dictionaries or any(map(is_unit, names))):
        return graph
    dictionaries, scores = checked(graph.dictionaries, model_names, card, warn), graph.scores
    if isinstance(scores, ScoreTable):
        scores = scores.over(UnitSpace.of(card.shape, card.d_mlp, dictionaries))
    graph = replace(graph, dictionaries=dictionaries, d_mlp=card.d_mlp, scores=scores)
    if graph.directions:
        for unit in numbered(space_of(graph, card.shape), graph.nodes or ())[1]:
            _check_width(unit.site, card)
    return graph


def model_named_by(traced: Traced) -> str | None:
    return traced.scan if traced.scan and (traced.scan_is_model or is_known_model(traced.scan)) else None


def _check_traced(
    traced: Traced, dictionaries: Mapping[str, Dictionary], model_names: Sequence[str], card: Card
) -> None:
    named, is_meant = model_named_by(traced), any(one.other_model for one in dictionaries.values())
    fix = "Use that model. If you mean it, write `transcoders: {path: NAME, other_model: true}`."
    if named and not is_meant and not _is_same_model(named, model_names):
        raise InputError(f"this attribution graph is for another model, {shown(named)}. {fix}")
    n_tokens = len(card.tokens.prompt(traced.prompt, prepend_bos=False))
    if not is_meant and traced.n_tokens not in (n_tokens, n_tokens + 1):
        raise InputError(
            f"this attribution graph is for another model: its prompt has {traced.n_tokens} tokens there, "
            f"and {n_tokens} here. {fix}"
        )
    if not dictionaries:
        raise InputError(
            "this attribution graph does not name its transcoders. Give their folder or hub name: "
            "`{path: FILE, transcoders: NAME}`."
        )


def width_of_site(name: str, card: Card) -> int:
    """Return how many numbers a direction at this site has."""
    space = UnitSpace(card.shape, card.d_mlp)
    space.check_site(UnitSite(name, 0))
    if name.startswith("r"):
        return card.d_model
    if name.startswith("a"):
        return card.head_widths[int(name[1:])]
    if neurons := [site.width for site in space.sites_of("neuron") if site.name == name]:
        return neurons[0]
    raise InputError(f"`{name}` has no neurons for a direction to lie in. Use the stream, `r{name[1:]}`.")


def _check_width(site: UnitSite, card: Card) -> None:
    if site.directions and (own := site.directions.rows.shape[1]) != (
        width := width_of_site(site.name, card)
    ):
        raise InputError(
            f"the directions have {own:,} numbers each, and `{site.name}` has {width:,}. Use an array for "
            "this model and site."
        )


def checked(
    dictionaries: Mapping[str, Dictionary], model_names: Sequence[str], card: Card, warn: Warn
) -> dict[str, Dictionary]:
    UnitSpace.of(card.shape, card.d_mlp, dictionaries)
    found = {}
    for site, dictionary in at_each_site(dictionaries, card.shape).items():
        dictionary = dictionary.starting_at(Path.cwd())
        is_of_set = is_transcoders(dictionary)
        with at(f"the {'transcoder' if is_of_set else 'dictionary'} at `{site}` ({dictionary})"):
            if is_of_set:
                dictionary = dictionary._replace(layer=max(int(site[1:]), 0))
                if not dictionary.other_model:  # before their weights are downloaded
                    _check_model(config_of(dictionary).model, model_names)
            facts = facts_of(dictionary)
            _check(facts, site, card)
            if not dictionary.other_model:
                _check_model(facts.model, model_names)
        for warning in facts.warnings:
            warn(
                f"{dictionary}: {warning}"
                if is_of_set
                else f"sae-lens warns of the dictionary at `{site}`: {warning}"
            )
        skipped = card.tokens.special if facts.skipped_tokens is True else facts.skipped_tokens or ()
        found[site] = dictionary._replace(
            identity=facts.identity,
            width=facts.width,
            skipped_tokens=tuple(skipped),
            n_written=facts.n_written,
        )
    _check_cross_layer(found, card.shape.n_layers)
    return found


def _check_cross_layer(dictionaries: Mapping[str, Dictionary], n_layers: int) -> None:
    for site, one in ((site, one) for site, one in dictionaries.items() if one.n_written):
        if one.layer + one.n_written != n_layers:
            raise InputError(
                f"the transcoder at `{site}` ({one}) is for a model of {one.layer + one.n_written} layers, "
                f"and this one has {n_layers}. Use transcoders for this model."
            )
        layers = (dictionaries.get(f"m{layer}") for layer in range(n_layers))
        if not all(other and other.whole_set == one.whole_set for other in layers):
            raise InputError(
                f"{one} is a cross-layer transcoder, whose features write to every later MLP. Give it as "
                "`transcoders`, which puts it at all of them."
            )


def _check(facts: Facts, site: str, card: Card) -> None:
    if facts.site != site:
        raise InputError(f"it was trained at `{facts.site}`. List it there, or use one for `{site}`.")
    width = width_of_site(site, card) if facts.writes == "Z" else card.d_model
    if (facts.d_in, facts.d_out) != (width, width):
        raise InputError(
            f"it reads {facts.d_in} and writes {facts.d_out} values, and the site has a width of {width}. "
            "Use one for this model."
        )
    if card.processing and not _is_given_by_processed_weights(facts, card.processing):
        raise InputError(
            "this model's weights were folded and centred by TransformerLens's compatibility mode, so it no "
            "longer computes the values that the dictionary was trained on. Load the model again without "
            "`enable_compatibility_mode()`."
        )


def _is_given_by_processed_weights(facts: Facts, processing: Processing) -> bool:
    """Processing drops each norm's weight, moves the value biases out of z, and centres the stream."""
    if facts.reads in ("Z", "MLP_NORMED"):
        return False
    return facts.reads == "MLP_SCALED" or facts.is_centred or processing is not Processing.FOLDED_AND_CENTRED


def _is_same_model(name: str, model_names: Sequence[str]) -> bool:
    def short(name: str) -> str:
        return Path(repository_of(name)).name.casefold().replace("-", "")

    return short(name) in map(short, model_names)


def _check_model(trained_on: str | None, model_names: Sequence[str]) -> None:
    if trained_on and not _is_same_model(trained_on, model_names):
        raise InputError(
            f"it was trained on another model, {shown(trained_on)}. Use one for this model. If you mean it, "
            "as for a base model's dictionary on its chat model or a copy under another name, add "
            "`other_model: true`, as in {path: FOLDER, other_model: true}."
        )
