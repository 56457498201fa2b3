"""Scores as one array in a catalog's order. A name is spelled out only when it is asked for."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy
from numpy.typing import NDArray

from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import LEVELS, Catalog
from circuitkit.circuits.positions import parse_place
from circuitkit.circuits.shape import Shape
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
        return digest(self._layout, hashlib.sha256(self.array.tobytes()).hexdigest())

    def ranked(self, background: Background, absolute: bool) -> "Ranked":
        """Those outside the background, best first. Ties stay in the catalog's order."""
        order = numpy.argsort(-abs(self.array) if absolute else -self.array, kind="stable")
        return Ranked(self.catalog, order[self.catalog.outside(background)[order]])

    def over(self, space: UnitSpace) -> "ScoreTable":
        """With a model's own sites, which must be as wide as those that were scored."""
        if not self.catalog.sites:
            return self
        sites = space.dictionary_sites if self.catalog.level == "feature" else space.neuron_sites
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
        return {"level": catalog.level, "sites": sites, "positions": list(catalog.places)}

    def as_data(self) -> dict[str, Any]:
        return self._layout | {"float32": base64.b64encode(self.array.astype("<f4").tobytes()).decode()}

    @classmethod
    def from_data(cls, data: Any, shape: Shape | None) -> "ScoreTable":
        if shape is None:
            raise InputError("`score_table` needs the `model` that circuitkit wrote beside it. Restore that.")
        try:
            widths, level = data["sites"], LEVELS[LEVELS.index(data["level"])]
            names = dictionaries_of(dict.fromkeys(widths, Dictionary()))
            sites = [UnitSite(x, int(widths[x]), Dictionary() if level == "feature" else None) for x in names]
            places = tuple(str(parse_place(place)) for place in data["positions"])
            array = numpy.frombuffer(base64.b64decode(data["float32"], validate=True), "<f4")
            catalog = Catalog(shape, level, tuple(sorted(sites, key=lambda site: site.order)), places)
            if len(catalog) == len(array) and not numpy.isnan(array).any():
                return cls(catalog, array)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            pass
        raise InputError("`score_table` is not as circuitkit wrote it. Restore it, or remove it.")


@dataclass(frozen=True, eq=False)
class Ranked(Sequence[str]):
    catalog: Catalog
    entries: Numbers

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [*map(self.catalog.name, self.entries[index].tolist())]
        return self.catalog.name(int(self.entries[index]))


def scores_in(catalog: Catalog, values: NDArray[numpy.float64]) -> Mapping[str, float]:
    """A graph's, from one for each entry."""
    if catalog.is_fine:
        return ScoreTable(catalog, values.astype(numpy.float32))
    return dict(zip(map(catalog.name, range(len(catalog))), values.tolist(), strict=True))
