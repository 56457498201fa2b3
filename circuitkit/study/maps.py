"""The results that `maps` and `paths` ask for."""

from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.analyses.analysis import Variant
from circuitkit.circuits.circuit import Circuit, by_reader, of_nodes, unpruned
from circuitkit.circuits.names import edge_names, is_edge, with_single_readers
from circuitkit.circuits.positions import Position, Where
from circuitkit.circuits.shape import Shape
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Units, UnitSpace
from circuitkit.errors import InputError, at, shown
from circuitkit.facts import Facts
from circuitkit.interventions import DENOISING, NOISING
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
    for name, position in (setting.positions.named | setting.positions.every_token).items():
        tokens = [example.clean[example.index(position)] for example in setting.examples]
        token, one_token = card.tokens.text(tokens[0]), len(set(tokens)) == 1
        for layer in range(card.shape.n_layers):
            for kind, site in _sites(card.shape, layer, position):
                if kind in study.maps:
                    yield Variant("map", site.name, site, MapCell(kind, name, token, one_token))
        if "experts" in study.maps and name in setting.positions.named:  # there are too many for every token
            for expert, circuit in _experts(UnitSpace(card.shape, card.d_mlp), position):
                yield Variant("map", expert, circuit, MapCell("experts", name, token, one_token))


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
