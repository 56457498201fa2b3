"""A claim that has neurons, experts or features. Each unit is numbered as one more node, after the logits."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy

from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims.claim import Claim, Placed, nodes_without
from circuitkit.circuits.claims.nodes import NodeClaim
from circuitkit.circuits.names import is_unit, names_at
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.units import ERROR, Numbers, Unit, UnitGroup, Units, UnitSite, UnitSpace

MOST_TRIED = 256  # parts, that a test takes out one by one
# The numbers of the features that fire on a task's prompts, by site and positions.
ActiveFeatures = Mapping[tuple[UnitSite, Where], Sequence[int]]


@dataclass(frozen=True)
class _Everywhere(Sequence[Placed]):
    """It makes a part only when asked for it."""

    nodes: Numbers

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: Any) -> Any:
        return Placed(int(self.nodes[index]), EVERYWHERE)


@dataclass(frozen=True)
class UnitClaim(Claim[Placed]):
    active: ActiveFeatures | None = None  # for each of its `feature_places`, and for all of their sites

    @cached_property
    def _of_nodes(self) -> NodeClaim:
        """Return its whole heads and MLPs."""
        return NodeClaim(self.circuit, self.background)

    @property
    def space(self) -> UnitSpace:
        assert self.background.space
        return self.background.space

    @cached_property
    def _sites(self) -> list[UnitSite]:
        return [*self.space.mlp_sites, *self.space.dictionary_sites, *self.space.direction_sites]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(site.numbers) for site in self._sites), initial=self.shape.logits + 1))

    def _node(self, unit: Unit) -> int:
        return self._starts[self._sites.index(unit.site)] + unit.site.numbers.index(unit.number)

    def unit(self, node: int) -> Unit | None:
        """Return None for a head or an MLP."""
        if (number := bisect_right(self._starts, node) - 1) < 0:
            return None
        return Unit(self._sites[number], self._sites[number].numbers[node - self._starts[number]])

    def node(self, name: str) -> int:
        return self._node(self.space.unit(name)) if is_unit(name) else self.shape.node(name)

    def node_name(self, node: int) -> str:
        return unit.name if (unit := self.unit(node)) else self.shape.node_names[node]

    def name(self, part: Placed) -> str:
        return self.node_name(part.node)

    def _is_free(self, site: UnitSite) -> bool:
        return bool(site.identity) or self.background.nodes.get(self.shape.mlp(site.layer)) != EVERYWHERE

    @cached_property
    def places(self) -> dict[int, Where]:
        listed: dict[Unit, Where] = defaultdict(lambda: NOWHERE)
        for unit, where in self.circuit.units or ():
            listed[unit] |= where
        claimed = {
            self._node(unit): where - self.background.units.get(unit, NOWHERE)
            for unit, where in listed.items()
            if self._is_free(unit.site)
        }
        return self._of_nodes.places | {
            node: claimed[node] for node in sorted(claimed) if claimed[node] != NOWHERE
        }

    @cached_property
    def parts(self) -> list[Placed]:
        return [Placed(node, where) for node, where in self.places.items()]

    @property
    def feature_places(self) -> set[tuple[UnitSite, Where]]:
        """Return each site and set of positions at which it claims a feature."""
        units = ((self.unit(node), where) for node, where in self.places.items())
        return {(x.site, where) for x, where in units if x and x.site.dictionary and x.number != ERROR}

    @cached_property
    def possible(self) -> Sequence[Placed]:
        """Return every part of the kinds that it claims."""
        kinds = {unit.site.kind for unit in map(self.unit, self.places) if unit}
        runs = [
            numpy.arange(start, start + len(site.numbers))
            for site, start in zip(self._sites, self._starts, strict=False)
            if self._is_free(site) and (site.dictionary or site.kind in kinds)
        ]
        nodes = [part.node for part in self._of_nodes.possible if self._of_nodes.parts]
        every = numpy.concatenate([numpy.array(nodes, numpy.int64), *runs])
        return _Everywhere(every[~numpy.isin(every, [*map(self._node, self.background.units)])])

    @property
    def n_background(self) -> int:
        n_units = self.circuit.units.count if self.circuit.units else 0
        return len(self.background.nodes) + n_units - (len(self.parts) - len(self._of_nodes.parts))

    def is_in_first_layer(self, part: Placed) -> bool:
        return (unit.site.layer if (unit := self.unit(part.node)) else self.shape.nodes[part.node].layer) == 0

    def holds(self, part: Placed) -> bool:
        where = self.places.get(part.node, NOWHERE)
        return where in (EVERYWHERE, part.where) or where.covering(part.where) == where

    def score(self, node: int, scores: Mapping[str, float]) -> float:
        """Return a unit's score, over the positions that it is claimed at."""
        return sum(scores.get(name, 0) for name in names_at(self.node_name(node), self.places[node]))

    def leading(self, scores: Mapping[str, float]) -> list[int]:
        """Return the best-scored, and of equals the first."""
        return sorted(sorted(self.places, key=lambda node: -abs(self.score(node, scores)))[:MOST_TRIED])

    def _split(self, parts: Collection[Placed]) -> tuple[list[Placed], list[UnitGroup]]:
        nodes, groups = [], defaultdict(list)
        for part in parts:
            if unit := self.unit(part.node):
                groups[unit.site, part.where].append(unit.number)
            else:
                nodes.append(part)
        return nodes, [(*place, numbers) for place, numbers in groups.items()]

    def keeping(self, parts: Collection[Placed]) -> Circuit:
        nodes, units = self._split(parts)
        return self.background.beside_nodes(dict(nodes), units)

    def with_errors(self, kept: bool) -> Circuit:
        """Return the circuit with every dictionary's error or with none, whatever it and its background
        list.
        """
        assert self.circuit.units
        features = ((u.site, where, [u.number]) for u, where in self.circuit.units if u.number != ERROR)
        errors = ((site, EVERYWHERE, [ERROR]) for site in self.space.dictionary_sites if kept)
        return replace(self.circuit, units=Units.of(self.space, [*features, *errors]))

    def model_without(self, parts: Collection[Placed]) -> Circuit:
        nodes, groups = self._split(parts)
        units = Units.of(self.space, groups) if groups else None
        return replace(nodes_without(self.shape, nodes), units=units and replace(units, removed=True))

    def model_without_anywhere(self) -> Circuit:
        return self.model_without([Placed(node, EVERYWHERE) for node in self.places])

    def model_without_nodes(self, nodes: Collection[int]) -> Circuit:
        return self.model_without([Placed(node, self.places[node]) for node in nodes])

    def without_nodes(self, nodes: Collection[int]) -> Circuit:
        gone = set(nodes)
        return self.keeping([part for part in self.parts if part.node not in gone])

    def drawn(self, rng: random.Random, kept: Sequence[Placed] = (), apart: bool = False) -> list[Placed]:
        """A unit's stand-in is of the same site. A feature's is one that fires, if those are known.

        An error or a shared expert has none, and stays, unless they are `apart`.
        """
        taken = {*dict(self.parts if apart else kept), *map(self._node, self.background.units)}
        staying, places = set(kept), defaultdict(list)
        chosen = self._of_nodes.drawn(rng, self._split(kept)[0], apart)
        for part in self.parts:
            if not (unit := self.unit(part.node)):
                continue
            has_stand_in = unit.number in range(unit.site.n_alike) and not unit.site.directions
            if part in staying or not (has_stand_in or apart):
                chosen.append(part)
            else:
                places[unit.site].append(part.where)
        for site, wheres in places.items():
            if self.active is not None and site.dictionary:
                chosen += self._drawn_among_active(rng, site, wheres, taken)
                continue
            first = self._node(Unit(site, 0))
            n_tried = min(site.n_alike, len(wheres) + len(taken))
            tried = rng.sample(range(first, first + site.n_alike), n_tried)
            chosen += map(Placed, (node for node in tried if node not in taken), wheres)
        return chosen

    def _drawn_among_active(
        self, rng: random.Random, site: UnitSite, wheres: Sequence[Where], taken: Collection[int]
    ) -> list[Placed]:
        """Where too few fire at the same positions, take those that fire anywhere, and then its own."""
        assert self.active is not None
        first, chosen = self._node(Unit(site, 0)), dict[int, Where]()
        own = [node - first for node in self.places if first <= node < first + site.width]
        for where in wheres:
            for pool in (self.active.get((site, where), ()), self.active.get((site, EVERYWHERE), ()), own):
                tried = (first + n for n in rng.sample(pool, min(len(pool), len(taken) + len(chosen) + 1)))
                if node := next((x for x in tried if x not in taken and x not in chosen), None):
                    chosen[node] = where
                    break
        return [Placed(*pair) for pair in chosen.items()]

    def control(self, rng: random.Random) -> Circuit:
        """A direction's stand-in is a random one of the same length, and is the same at all of its sites."""
        drawn, directions = super().control(rng), self.space.directions
        return drawn.with_directions(directions.at_random(rng.getrandbits(64))) if directions else drawn

    def drawn_of_size(self, rng: random.Random, size: int) -> list[Placed]:
        return [self.possible[index] for index in rng.sample(range(len(self.possible)), size)]
