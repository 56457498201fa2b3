"""All that discovery scores, in order: edges, nodes or units, each as a whole or at each of some places."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy
from numpy.typing import NDArray

from circuitkit.circuits.background import Background
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.names import is_edge, is_unit, place_of
from circuitkit.circuits.positions import EVERYWHERE, NOWHERE, Where
from circuitkit.circuits.shape import Shape, node_of
from circuitkit.circuits.units import Numbers, UnitGroup, UnitSite

LEVELS = ("edge", "node", "neuron", "feature", "expert")
MOST_NAMED = 500_000  # edges; GPT-2 medium has 231,877, and GPT-2 large has over a million


@dataclass(frozen=True)
class Catalog:
    """A *part* is an edge, a node or a unit. An *entry* is a part at a place, and a part's are in a row."""

    shape: Shape
    level: str
    sites: tuple[UnitSite, ...] = ()  # of its units
    places: tuple[str, ...] = ()  # as they follow an `@`

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Catalog, (self.shape, self.level, self.sites, self.places)

    @property
    def is_fine(self) -> bool:
        """Say whether it divides nodes into units, or parts by position."""
        return bool(self.sites or self.places)

    @property
    def is_large(self) -> bool:
        """Say whether it may have too many entries to hold their names, or each example's scores."""
        return self.is_fine or len(self) > MOST_NAMED

    @cached_property
    def wheres(self) -> list[Where]:
        return [place_of(f"@{place}")[1] for place in self.places] or [EVERYWHERE]

    @cached_property
    def starts(self) -> list[int]:
        """Return the first part of each site, and then the number of parts."""
        return list(accumulate((len(site.numbers) for site in self.sites), initial=0))

    @property
    def n_parts(self) -> int:
        return {"edge": self.shape.n_edges, "node": self.shape.logits - 1}.get(self.level, self.starts[-1])

    def __len__(self) -> int:
        return self.n_parts * len(self.wheres)

    def split(self, entries: Sequence[int] | Numbers) -> tuple[Numbers, Numbers]:
        """Return each entry's part, and its place among `wheres`."""
        return numpy.divmod(numpy.asarray(entries, numpy.int64), len(self.wheres))

    def name(self, entry: int) -> str:
        part, place = divmod(entry, len(self.wheres))
        if self.level == "edge":
            name = self.shape.edge_name(*self.shape.numbered_edge(part))
        elif self.level == "node":
            name = self.shape.node_names[1 + part]
        else:
            site = self.sites[number := bisect_right(self.starts, part) - 1]
            name = site.unit_name(site.numbers[part - self.starts[number]])
        return f"{name}@{self.places[place]}" if self.places else name

    def part(self, name: str) -> int | None:
        """Return the part that a name with no position stands for, if it is of this level."""
        if is_edge(name) != (self.level == "edge") or is_unit(name) != bool(self.sites):
            return None
        if self.level == "edge":
            return self.shape.edge_number(*self.shape.edge(name))
        if self.level == "node":
            return None if name in ("input", "logits") else self.shape.node(name) - 1
        for site, start in zip(self.sites, self.starts, strict=False):
            if (number := site.number_of(name)) is not None:
                return start + site.numbers.index(number)
        return None

    def entry(self, name: str) -> int | None:
        whole, where = place_of(name)
        part = self.part(whole)
        return (
            None
            if part is None or where not in self.wheres
            else part * len(self.wheres) + self.wheres.index(where)
        )

    def entries_of(self, names: Iterable[str]) -> list[int]:
        """These parts, at every place."""
        parts = sorted(part for part in map(self.part, names) if part is not None)
        return [part * len(self.wheres) + place for part in parts for place in range(len(self.wheres))]

    def outside(self, background: Background) -> NDArray[numpy.bool_]:
        """Return a mask [entry] that is true where the entry's part is outside the background.

        An MLP there brings its neurons or experts.
        """
        free = numpy.ones(self.n_parts, bool)
        if self.level == "edge" and not background.is_empty:
            shape, free_nodes = self.shape, ~numpy.isin(range(self.shape.logits + 1), [*background.nodes])
            for reader, (first, end) in zip(shape.all_readers, pairwise(shape.first_edges), strict=True):
                free[first:end] = free_nodes[: end - first] & free_nodes[node_of(reader)]
            free[[shape.edge_number(*edge) for edge in background.edges]] = False
        if self.level == "node":
            free[[node - 1 for node in background.nodes]] = False
        for site, start in zip(self.sites, self.starts, strict=False):
            if not site.dictionary and self.shape.mlp(site.layer) in background.nodes:
                free[start : start + site.width] = False
        free[[part for unit in background.units if (part := self.part(unit.name)) is not None]] = False
        return free.repeat(len(self.wheres))

    def by_site(self, parts: Numbers) -> Iterable[tuple[UnitSite, Numbers, Numbers]]:
        """For each site, return where its units are among these parts, and their numbers."""
        for site, start in zip(self.sites, self.starts, strict=False):
            here = numpy.flatnonzero((start <= parts) & (parts < start + len(site.numbers)))
            yield site, here, parts[here] - start + site.numbers.start

    def circuit(self, entries: Sequence[int] | Numbers, background: Background) -> Circuit:
        """These entries, and the background."""
        parts, places = self.split(entries)
        if self.sites:
            groups: list[UnitGroup] = [
                (site, self.wheres[place], numbers[places[here] == place])
                for site, here, numbers in self.by_site(parts)
                for place in numpy.unique(places[here])
            ]
            return background.beside_nodes({}, groups)
        wheres: dict[int, Where] = {}
        for part, place in zip(parts.tolist(), places.tolist(), strict=True):
            wheres[part] = wheres.get(part, NOWHERE).covering(self.wheres[place])
        if self.level == "node":
            return background.beside_nodes({1 + part: where for part, where in wheres.items()})
        edges = {self.shape.numbered_edge(part): where for part, where in wheres.items()}
        return background.beside_edges(edges, edges)
