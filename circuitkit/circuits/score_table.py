"""Scores as one array in a catalog's order. A name is spelled out only when it is asked for."""

import base64
import binascii
import hashlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy
from numpy.typing import NDArray

from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import LEVELS, Catalog
from circuitkit.circuits.positions import parse_place
from circuitkit.circuits.shape import INPUT, Shape
from circuitkit.circuits.units import Dictionary, Numbers, UnitSite, UnitSpace, dictionaries_of
from circuitkit.errors import InputError
from circuitkit.files import digest


@dataclass(frozen=True, eq=False, repr=False)
class ScoreTable(Mapping[str, float]):
    catalog: Catalog
    array: NDArray[numpy.float32]

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[str]:
        return map(self.catalog.name, range(len(self)))

    def __getitem__(self, name: str) -> float:
        if (entry := self.catalog.entry(name)) is None:
            raise KeyError(name)
        return float(self.array[entry])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoreTable) and self.key == other.key

    @cached_property
    def key(self) -> str:
        return digest(self._layout, hashlib.sha256(self.array.data).hexdigest())

    def ranked(self, background: Background, absolute: bool) -> "Ranked":
        """Rank the entries outside the background, best first. Ties stay in the catalog's order."""
        return Ranked(self, self.catalog.outside(background), absolute)

    def over(self, space: UnitSpace) -> "ScoreTable":
        """Return the table over a model's own sites, which must be as wide as those that were scored."""
        if not self.catalog.sites:
            return self
        sites = space.sites_of(self.catalog.level)
        if [site[:2] for site in sites] != [site[:2] for site in self.catalog.sites]:
            raise InputError(
                f"its scores are for other {self.catalog.level}s ({self._layout['sites']}). Use the model "
                "and the dictionaries that they were found with."
            )
        catalog = replace(self.catalog, sites=sites)
        return self if catalog == self.catalog else ScoreTable(catalog, self.array)

    @property
    def _layout(self) -> dict[str, Any]:
        catalog = self.catalog
        sites = {site.name: site.width for site in catalog.sites}
        shared = [site.name for site in catalog.sites if site.has_shared]
        layout = {"level": catalog.level, "sites": sites, "positions": list(catalog.places)}
        return layout | {"shared": shared} if shared else layout

    def as_data(self) -> dict[str, Any]:
        return self._layout | {
            "float32": base64.b64encode(self.array.astype("<f4", copy=False).data).decode()
        }

    @classmethod
    def from_data(cls, data: Any, shape: Shape | None) -> "ScoreTable":
        if shape is None:
            raise InputError("`score_table` needs the `model` that circuitkit wrote beside it. Restore that.")
        try:
            widths, level = data["sites"], LEVELS[LEVELS.index(data["level"])]
            names = dictionaries_of(dict.fromkeys(widths, Dictionary()))
            dictionary, shared = Dictionary() if level == "feature" else None, data.get("shared", ())
            sites = [UnitSite(x, int(widths[x]), dictionary, level == "expert", x in shared) for x in names]
            places = tuple(str(parse_place(place)) for place in data["positions"])
            array = numpy.frombuffer(binascii.a2b_base64(data["float32"], strict_mode=True), "<f4")
            catalog = Catalog(shape, level, tuple(sorted(sites, key=lambda site: site.order)), places)
            if len(catalog) == len(array) and not numpy.isnan(array).any():
                return cls(catalog, array)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            pass
        raise InputError("`score_table` is not as circuitkit wrote it. Restore it, or remove it.")


@dataclass(frozen=True, eq=False)
class Ranked(Sequence[str]):
    """The names of a table's entries, best first. Only as many are sorted as are asked for."""

    table: ScoreTable
    free: NDArray[numpy.bool_]  # [entry]: whether it is outside the background
    absolute: bool

    @cached_property
    def _size(self) -> int:
        return int(numpy.count_nonzero(self.free))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        done = 0
        while done < len(self):
            more = self.best(16 * done + 1024)[done:].tolist()
            yield from map(self.table.catalog.name, more)
            done += len(more)

    def best(self, n: int, among: slice = slice(0, None)) -> Numbers:
        """Return the `n` best entries, in order."""
        keys = self._keys(among)
        if not (n := min(n, int(numpy.count_nonzero(self.free[among])))):
            return numpy.zeros(0, numpy.int64)
        keys.partition(n - 1)
        worst, keys = keys[n - 1], self._keys(among)
        better = numpy.flatnonzero(keys < worst)
        chosen = numpy.concatenate([better, numpy.flatnonzero(keys == worst)[: n - len(better)]])
        return among.start + chosen[numpy.argsort(keys[chosen], kind="stable")]

    def _keys(self, among: slice) -> NDArray[numpy.float32]:
        """The best is the lowest. The background is NaN, which sorts last."""
        scores = self.table.array[among]
        keys = abs(scores) if self.absolute else scores.copy()
        keys[~self.free[among]] = numpy.nan
        return numpy.negative(keys, out=keys)

    def greedy(self, n: int) -> list[str]:
        """Choose edges as `Graph.greedy` does, looking only at those into the nodes that it reaches."""
        catalog, shape, n_places = (
            self.table.catalog,
            self.table.catalog.shape,
            len(self.table.catalog.wheres),
        )
        frontier: list[tuple[float, int]] = []
        chosen: list[str] = []
        reached, new = {INPUT}, {shape.logits}
        while len(chosen) < n:
            while new:
                reached.add(node := new.pop())
                for reader in shape.readers(node):
                    first = shape.edge_number(0, reader) * n_places
                    into = slice(first, first + shape.n_sources(reader) * n_places)
                    best = self.best(n - len(chosen), into)
                    for pair in zip(self._keys(into)[best - first].tolist(), best.tolist(), strict=True):
                        heapq.heappush(frontier, pair)
                    new.update(set((numpy.flatnonzero(~self.free[into]) // n_places).tolist()) - reached)
            if not frontier:
                break
            _, entry = heapq.heappop(frontier)
            chosen.append(catalog.name(entry))
            new = {shape.numbered_edge(entry // n_places)[0]} - reached
        return chosen

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        ranks = range(len(self))[index]
        if isinstance(ranks, int):
            return self.table.catalog.name(int(self.best(ranks + 1)[-1]))
        return [*map(self.table.catalog.name, self.best(max(ranks, default=-1) + 1)[ranks].tolist())]


def scores_in(catalog: Catalog, values: NDArray[numpy.floating]) -> Mapping[str, float]:
    """Build a graph's scores, from one for each entry."""
    if catalog.is_large:
        return ScoreTable(catalog, values.astype(numpy.float32, copy=False))
    return dict(zip(map(catalog.name, range(len(catalog))), values.tolist(), strict=True))
