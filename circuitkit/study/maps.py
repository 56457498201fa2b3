"""The results that `maps` and `paths` ask for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.circuit import Circuit, by_reader, of_nodes, unpruned
from circuitkit.circuits.names import edge_names, is_edge, with_single_readers
from circuitkit.circuits.positions import Position, Where, parse_place
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Units, UnitSpace
from circuitkit.errors import InputError, at, shown
from circuitkit.facts import Facts
from circuitkit.interventions import DENOISING, NOISING
from circuitkit.prompts.example import Example
from circuitkit.sections import word
from circuitkit.study.preparing import aligned
from circuitkit.study.schema import Study
from circuitkit.study.setting import Setting
from circuitkit.study.tasks import Warn
from circuitkit.study.wanted import WantedResult, no_candidate, wanted_result


@dataclass(frozen=True)
class MapCell(Facts):
    map: str  # heads, mlps, experts, stream or paths
    position: str | None = None
    token: str | None = None  # the first example's at that position
    one_token: bool | None = None  # whether every example has that token there
    reader: str | None = None  # of a path


def check_maps(study: Study, setting: Setting, warn: Warn) -> None:
    shape = setting.model.card.shape
    if study.maps or study.paths:
        setting.task.require_answers("a map")
        setting.task.require_pairs("a map")
        aligned(setting.examples, setting.encoder, "a map")
    if "mlps" in study.maps and not shape.mlps:
        raise InputError(f"`maps` has `mlps`, and {setting.model.label} has none. Remove it.")
    if "experts" in study.maps and not UnitSpace(shape, setting.model.card.d_mlp).sites_of("expert"):
        raise InputError(f"`maps` has `experts`, and {setting.model.label} has none. Remove it.")
    if study.maps or study.attention:
        setting.positions.check(set(setting.positions.named.values()))
    if study.maps:
        with at(f"`map_tokens` on {setting.task.label}"):
            _tokens(study, setting)
    if study.attention and not all(example.correct and example.incorrect for example in setting.examples):
        warn(f"`direct_effects` stays empty on {setting.task.label}: its metric has no logit difference.")
    with at(f"`paths` on {setting.model.label}"):
        _readers(study, shape)


def map_results(study: Study, setting: Setting) -> Iterator[WantedResult]:
    owner = no_candidate(setting)
    for variant in (*_site_variants(study, setting), *_path_variants(study, setting.model.card.shape)):
        yield from (wanted_result(owner, variant, name) for name in (DENOISING.name, NOISING.name))


def _site_variants(study: Study, setting: Setting) -> Iterator[Variant]:
    """Yield the cells by position and then by layer, which is how the engine takes them together."""
    if not study.maps:
        return
    card = setting.model.card
    for name, position in (setting.positions.named | _tokens(study, setting)).items():
        tokens = [example.clean[example.index(position)] for example in setting.examples]
        token, one_token = card.tokens.text(tokens[0]), len(set(tokens)) == 1
        for layer in range(card.shape.n_layers):
            for kind, site in _sites(card.shape, layer, position):
                if kind in study.maps:
                    yield Variant("map", site.name, site, MapCell(kind, name, token, one_token))
        if "experts" in study.maps and name in setting.positions.named:  # there are too many for every token
            for expert, circuit in _experts(UnitSpace(card.shape, card.d_mlp), position):
                yield Variant("map", expert, circuit, MapCell("experts", name, token, one_token))


def _tokens(study: Study, setting: Setting) -> dict[str, Position]:
    """Return the single tokens that the maps cover, besides the named positions."""
    every, asked, examples = setting.positions.every_token, study.map_tokens, setting.examples
    if word(asked) == "none":
        return {}
    if word(asked) == "differing":
        first = min(_first_difference(example) - example.start for example in examples)
        return {name: position for name, position in every.items() if position.offset >= first}
    if not every:
        raise InputError("the prompts differ in length, so a map has only their named positions. Remove it.")
    if word(asked) == "all":
        return every
    setting.positions.check([place := parse_place(asked.casefold())])
    covered = {index - example.start for example in examples for index in example.indices(place)}
    return {name: position for name, position in every.items() if position.offset in covered}


def _first_difference(example: Example) -> int:
    """Before this token a pair's two runs are the same, so patching there changes nothing."""
    partners = example.counterparts or range(len(example.clean))
    differ = (i for i, x in enumerate(partners) if x != i or example.clean[i] != example.corrupt[x])
    return next(differ, len(example.clean))


def cost_of_maps(results: Sequence[WantedResult]) -> str:
    """Say what the cells among these results will take to compute, if there are any."""

    @cache
    def prompts_from(setting: Setting, position: Position) -> float:
        """Count the tokens from there on, each as a share of its prompt."""
        return sum(1 - example.index(position) / len(example.clean) for example in setting.examples)

    cells = [result for result in results if result.variant.role == "map"]
    # Under each intervention, both prompts of every pair run once in full.
    n_passes = sum(2.0 * len(setting.examples) for setting, _ in {(x.setting, x.intervention) for x in cells})
    for cell in cells:
        if isinstance(site := cell.circuit, Site):
            [position], n_layers = site.anchors, site.shape.n_layers
            n_after = n_layers - site.layer - (site.node is None)
            n_passes += prompts_from(cell.setting, position) * n_after / n_layers
        else:
            n_passes += len(cell.setting.examples)
    if not cells:
        return ""
    longest = max(len(x.clean) for setting in {cell.setting for cell in cells} for x in setting.examples)
    return (
        f"The maps have {len(cells):,} cells to compute. That is roughly the work of {math.ceil(n_passes):,} "
        f"forward passes, each on one prompt of up to {longest:,} tokens. `map_tokens` and `n_examples` "
        "lower it."
    )


def _experts(space: UnitSpace, position: Position) -> Iterator[tuple[str, Circuit]]:
    for site in space.sites_of("expert"):
        for number in site.numbers:
            units = Units.of(space, [(site, Where(frozenset([position])), [number])])
            yield site.unit_name(number), of_nodes(space.shape, {}, units)


def _sites(shape: Shape, layer: int, position: Position) -> Iterator[tuple[str, Site]]:
    for node in shape.heads(layer):
        yield "heads", Site.of_node(shape, node, position)
    if shape.has_mlp(layer):
        yield "mlps", Site.of_node(shape, shape.mlp(layer), position)
    yield "stream", Site.of_stream(shape, layer, position)


def _path_variants(study: Study, shape: Shape) -> Iterator[Variant]:
    for reader in _readers(study, shape):
        cell = MapCell("paths", reader=shape.reader_name(reader))
        for source in range(shape.n_sources(reader)):
            yield Variant(
                "map", shape.node_names[source], unpruned(shape, by_reader([(source, reader)])), cell
            )


def _readers(study: Study, shape: Shape) -> list[int]:
    """A head with no q, k or v stands for all three."""
    readers = []
    for text in study.paths:
        if is_edge(text) or "@" in text or edge_names(f"input->{text}") == ["input->input"]:
            raise InputError(
                f"{shown(text)} is not a reader. Write one such as `a9.h9<q>`, `m3` or `logits`."
            )
        readers += [
            shape.edge(edge)[1] for edge in with_single_readers(edge_names(f"input->{text}"), shape).values()
        ]
    return list(dict.fromkeys(readers))
