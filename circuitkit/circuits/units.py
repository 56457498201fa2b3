"""Units: the neurons or the experts of an MLP, the features and the error of a dictionary, and directions."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from circuitkit.circuits.directions import Directions
from circuitkit.circuits.names import EVERY_LAYER, unit_kind
from circuitkit.circuits.positions import NOWHERE, Where
from circuitkit.circuits.shape import Shape, set_of
from circuitkit.errors import InputError, shown
from circuitkit.files import digest

ERROR = -1  # the error's number among a dictionary's features
EMBEDDING_SITE = "r-1"  # the residual stream before layer 0
EVERY_MLP = "m*"
Numbers = NDArray[numpy.int64]  # of some of a site's units, in order


class Dictionary(NamedTuple):
    """This says where a sparse autoencoder or a transcoder is and, once it has been read, what it is."""

    folder: str | None = None
    release: str | None = None
    id: str | None = None
    identity: str = ""  # a hash of its content
    width: int = 0
    other_model: bool = False  # whether the user means it for a model that it was not trained on
    skipped_tokens: tuple[int, ...] = ()  # the model's tokens that it was not trained on
    transcoders: str | None = None  # a set of circuit-tracer's: its hub name, or a folder until that is found
    layer: int = 0  # which of such a set it is
    n_written: int = 0  # if it is cross-layer, the layers that its features write to, from its own on

    @classmethod
    def of(cls, given: Any) -> "Dictionary":
        """Read a folder's path, or a mapping with `path`, with `transcoders`, or with `release` and `id`."""
        if isinstance(given, Dictionary):
            return given
        if isinstance(given, str | Path):
            given = {"path": given}
        keys = {str(key).lower(): x for key, x in given.items()} if isinstance(given, Mapping) else {}
        if (meant := str(keys.pop("other_model", False)).lower()) not in ("true", "false"):
            raise InputError(f"`other_model` is {shown(meant)}. Write true or false.")
        is_text = all(isinstance(x, str | Path) and str(x) for x in keys.values())
        if keys.keys() not in ({"path"}, {"transcoders"}, {"release", "id"}) or not is_text:
            raise InputError(f"{shown(given)} is not a dictionary. Give a folder, or its `release` and `id`.")
        folder, name = (str(keys[key]) if key in keys else None for key in ("path", "transcoders"))
        return cls(folder, keys.get("release"), keys.get("id"), other_model=meant == "true", transcoders=name)

    def as_data(self) -> str | dict[str, Any]:
        if self.folder and not self.other_model:
            return self.folder
        keys = {"path": self.folder, "release": self.release, "id": self.id, "transcoders": self.transcoders}
        return {key: value for key, value in (keys | {"other_model": self.other_model}).items() if value}

    def starting_at(self, folder: Path) -> "Dictionary":
        """The name of a set of transcoders is a folder if there is one, or if it can only be a path."""
        name = self.transcoders
        if name and (name.startswith((".", "/", "~")) or os.path.isdir(folder / name)):  # noqa: PTH112 - it never raises
            return self._replace(folder=name, transcoders=None).starting_at(folder)
        if not self.folder:
            return self
        return self._replace(folder=str((folder / Path(self.folder).expanduser()).resolve()))

    @property
    def whole_set(self) -> "Dictionary":
        """Return what the layers of one set of transcoders have in common."""
        return Dictionary(self.folder, other_model=self.other_model, transcoders=self.transcoders)

    def __str__(self) -> str:
        return self.folder or self.transcoders or f"{self.release}, {self.id}"


def dictionaries_of(given: Any) -> dict[str, Dictionary]:
    """Return the dictionaries by site, in our spelling. The site `m*` stands for every MLP."""
    if not isinstance(given, Mapping):
        raise InputError(f"`dictionaries` is {shown(given)}. Map each site to one: {{r5: FOLDER}}.")
    found = {}
    for text, dictionary in given.items():
        if not (site := re.fullmatch(r"\s*([amr])([0-9]{1,4}|(?<=r)-1|(?<=m)\*)\s*", str(text).lower())):
            raise InputError(f"{shown(text)} is not a site for a dictionary. Use one such as a3, m3 or r3.")
        if (name := EVERY_MLP if site[2] == EVERY_LAYER else f"{site[1]}{int(site[2])}") in found:
            raise InputError(f"`{name}` has two dictionaries. Keep one.")
        found[name] = Dictionary.of(dictionary)
    return found


def transcoders_of(given: Any) -> dict[str, Dictionary]:
    """Read the key `transcoders`: a folder or a hub name, alone or as `{path: ..., other_model: true}`."""
    keys = given if isinstance(given, Mapping) else {"path": given}
    renamed = {"transcoders" if str(key).lower() == "path" else key: value for key, value in keys.items()}
    try:
        if (dictionary := Dictionary.of(renamed)).transcoders:
            return {EVERY_MLP: dictionary}
    except InputError:
        pass
    raise InputError(
        f"`transcoders` is {shown(given)}. Give a folder or a hub name, or {{path: NAME, other_model: true}}."
    )


def with_transcoders(dictionaries: Mapping[str, Dictionary], given: Any) -> dict[str, Dictionary]:
    """Return the dictionaries with these transcoders at every MLP, in place of any that were there."""
    return {site: one for site, one in dictionaries.items() if site[0] != "m"} | transcoders_of(given)


def at_each_site(dictionaries: Mapping[str, Dictionary], shape: Shape) -> dict[str, Dictionary]:
    """Return the dictionaries with `m*` spelled out."""
    found = dict(dictionaries)
    if every := found.pop(EVERY_MLP, None):
        for site in (f"m{layer}" for layer in range(shape.n_layers) if shape.has_mlp(layer)):
            if found.setdefault(site, every).as_data() != every.as_data():
                raise InputError(f"`{site}` has both a dictionary and the `transcoders`. Keep one.")
    return found


class MlpUnits(NamedTuple):
    """What one layer's MLP is made of. With neither neurons nor experts, it can only be kept whole."""

    n_neurons: int = 0
    n_experts: int = 0  # that tokens are routed to
    has_shared: bool = False  # an expert that takes every token


MlpWidths = int | tuple[MlpUnits, ...]  # the neurons of every MLP or, if that is not all, each layer's units


def widths_of(layers: Sequence[Sequence[int]]) -> MlpWidths:
    units = tuple(MlpUnits(n_neurons, n_experts, bool(shared)) for n_neurons, n_experts, shared in layers)
    return units[0].n_neurons if len(set(units)) == 1 and units[0].n_neurons else units


class UnitSite(NamedTuple):
    name: str  # such as a3, m3 or r3
    width: int  # its units, or 0 while that is not known
    dictionary: Dictionary | None = None  # None for an MLP's neurons or experts
    is_mixture: bool = False
    has_shared: bool = False  # if so, the shared expert is its last unit
    directions: Directions | None = None  # if those are its units

    @property
    def identity(self) -> str | None:
        """Return a hash of what its units are, unless they are the model's own."""
        source = self.dictionary or self.directions
        return source.identity if source else None

    @property
    def cross_layer_set(self) -> Dictionary | None:
        """Return the cross-layer transcoder that it is a layer of, if it is one."""
        return self.dictionary.whole_set if self.dictionary and self.dictionary.n_written else None

    def writes_to(self, other: "UnitSite") -> bool:
        """Say whether its units write to that site, which is its own unless they cross layers."""
        if self.cross_layer_set:
            return other.cross_layer_set == self.cross_layer_set and other.layer >= self.layer
        return other == self

    @property
    def kind(self) -> str:
        if self.directions:
            return "direction"
        return "feature" if self.dictionary else "expert" if self.is_mixture else "neuron"

    @property
    def layer(self) -> int:
        """Return the layer whose activations hold its value. The stream before layer 0 is that layer's
        input.
        """
        return max(int(self.name[1:]), 0)

    @property
    def order(self) -> tuple[int, str, bool]:
        """Return its place in the model, for sorting."""
        return int(self.name[1:]), self.name, self.dictionary is not None

    @property
    def numbers(self) -> range:
        """Return the numbers of all its units."""
        return range(ERROR if self.dictionary else 0, self.width)

    @property
    def n_alike(self) -> int:
        """Count the units that can stand in for each other: not the error, nor the shared expert."""
        return self.width - self.has_shared

    def unit_name(self, number: int) -> str:
        if self.has_shared and number == self.n_alike:
            return f"{self.name}.shared"
        return f"{self.name}.error" if number == ERROR else f"{self.name}.{self.kind[0]}{number}"

    def number_of(self, name: str) -> int | None:
        """Return the number of a unit in our spelling, or None if it is not one of this site's."""
        place, _, ending = name.partition(".")
        if (place, unit_kind(name)) != (self.name, self.kind):
            return None
        if ending in ("shared", "error"):
            return ERROR if ending == "error" else self.n_alike if self.has_shared else None
        return None if self.width and int(ending[1:]) >= self.n_alike else int(ending[1:])

    def nodes(self, shape: Shape) -> int:
        """Return the set of those that write its value."""
        if self.name.startswith("r"):
            return 0
        return set_of(shape.heads(self.layer) if self.name.startswith("a") else [shape.mlp(self.layer)])


class Unit(NamedTuple):
    site: UnitSite
    number: int

    @property
    def name(self) -> str:
        return self.site.unit_name(self.number)


UnitGroup = tuple[UnitSite, Where, Iterable[int]]  # some of a site's units, at the same positions


def grouped(units: Mapping[Unit, Where]) -> list[UnitGroup]:
    return [(unit.site, where, [unit.number]) for unit, where in units.items() if where != NOWHERE]


@dataclass(frozen=True)
class UnitSpace:
    """The units that a circuit could name."""

    shape: Shape
    d_mlp: MlpWidths = 0  # 0 while the model is not known
    dictionary_sites: tuple[UnitSite, ...] = ()
    directions: Directions | None = None

    @classmethod
    def of(
        cls,
        shape: Shape,
        d_mlp: MlpWidths | None,
        dictionaries: Mapping[str, Dictionary],
        directions: Directions | None = None,
    ) -> "UnitSpace":
        sites = (UnitSite(name, one.width, one) for name, one in at_each_site(dictionaries, shape).items())
        space = cls(shape, d_mlp or 0, tuple(sorted(sites, key=lambda site: site.order)), directions)
        for site in space.dictionary_sites:
            space.check_site(site)
        return space

    @cached_property
    def mlp_sites(self) -> tuple[UnitSite, ...]:
        """Return the site of each MLP that has neurons or experts."""
        if isinstance(self.d_mlp, int):
            layers = filter(self.shape.has_mlp, range(self.shape.n_layers))
            return tuple(UnitSite(f"m{layer}", self.d_mlp) for layer in layers)
        return tuple(
            UnitSite(f"m{layer}", n_neurons or n_experts + has_shared, None, bool(n_experts), has_shared)
            for layer, (n_neurons, n_experts, has_shared) in enumerate(self.d_mlp)
            if n_neurons or n_experts
        )

    @cached_property
    def direction_sites(self) -> tuple[UnitSite, ...]:
        if not self.directions:
            return ()
        names = [EMBEDDING_SITE, *(f"{letter}{n}" for n in range(self.shape.n_layers) for letter in "amr")]
        sites = (UnitSite(name, len(self.directions.rows), directions=self.directions) for name in names)
        return tuple(filter(self._has, sites))

    def units_named(self, name: str) -> list[Unit]:
        """Return the one unit of this name or, for a name such as `r*.d0`, one in each layer."""
        if name[1] != EVERY_LAYER:
            return [self.unit(name)]
        places = [x.name for x in self.direction_sites if x.name[0] == name[0] and x.name != EMBEDDING_SITE]
        return [self.unit(f"{place}{name[2:]}") for place in places or [f"{name[0]}0"]]

    def sites_of(self, kind: str) -> tuple[UnitSite, ...]:
        return tuple(site for site in (*self.mlp_sites, *self.dictionary_sites) if site.kind == kind)

    def unit(self, name: str) -> Unit:
        place, kind = name.partition(".")[0], unit_kind(name)
        if kind == "direction" and not self.directions:
            raise InputError(f"`{name}` needs an array. Name its file in the circuit's `directions`.")
        if place[1:] == EVERY_LAYER:
            raise InputError(f"`{name}` stands for a direction in every layer. Name one layer here.")
        by_kind = {"feature": self.dictionary_sites, "direction": self.direction_sites}
        sites = by_kind.get(kind or "", self.mlp_sites)
        site = next((site for site in sites if site.name == place), None)
        if kind == "feature" and not site:
            raise InputError(f"`{name}` needs a dictionary at `{place}`. Add one to `dictionaries`.")
        self.check_site(site or UnitSite(place, 0))
        if site and kind == "expert" and not site.width:
            site = site._replace(is_mixture=True, has_shared=True)
        if not site:
            raise InputError(f"there is no `{name}`: this model's `{place}` has no parts. Keep it whole.")
        if (number := site.number_of(name)) is None:
            raise InputError(
                f"there is no `{name}`: the {site.kind}s of `{place}` are 0-{site.n_alike - 1}"
                f"{' and `shared`' * site.has_shared}, as in `{site.unit_name(0)}`. Correct the name."
            )
        return Unit(site, number)

    def _has(self, site: UnitSite) -> bool:
        layer = self.shape.layers[site.layer] if site.layer < self.shape.n_layers else None
        return bool(layer and {"a": layer.n_heads, "m": layer.has_mlp, "r": True}[site.name[0]])

    def check_site(self, site: UnitSite) -> None:
        if not self._has(site):
            raise InputError(f"the model ({self.shape}) has no site `{site.name}`. Correct the name.")


@dataclass(frozen=True, eq=False)
class Units:
    """These are the units that a circuit lists.

    Its sites' other units are replaced or, if these are `removed`, kept.
    """

    space: UnitSpace
    listed: Mapping[UnitSite, Mapping[Where, Numbers]]  # in the model's order, with every dictionary's site
    removed: bool = False

    @classmethod
    def of(cls, space: UnitSpace, groups: Iterable[UnitGroup]) -> "Units | None":
        """Return None if there is no site to split."""
        lists: dict[UnitSite, dict[Where, list[int]]] = {
            site: defaultdict(list) for site in space.dictionary_sites
        }
        for site, where, numbers in groups:
            lists.setdefault(site, defaultdict(list))[where].extend(numbers)
        for site in (site for site in lists if site.directions):
            if other := next((x for x in lists if x.name == site.name and x != site), None):
                raise InputError(f"`{site.name}` has both directions and {other.kind}s. List one kind there.")
        listed = {
            site: {where: numpy.unique(numbers) for where, numbers in lists[site].items()}
            for site in sorted(lists, key=lambda site: site.order)
        }
        return cls(space, listed) if listed else None

    def __iter__(self) -> Iterator[tuple[Unit, Where]]:
        for site, by_place in self.listed.items():
            for where, numbers in by_place.items():
                yield from ((Unit(site, number), where) for number in numbers.tolist())

    def numbers(self, site: UnitSite) -> Numbers:
        """Return the numbers of the units that are listed anywhere."""
        return numpy.unique(numpy.concatenate([numpy.zeros(0, numpy.int64), *self.listed[site].values()]))

    @property
    def has_directions(self) -> bool:
        return any(site.directions for site in self.listed)

    def with_directions(self, directions: Directions) -> "Units":
        """Return the same units, with the rows of another array in place of its own directions."""
        listed = {
            site._replace(directions=directions) if site.directions else site: by_place
            for site, by_place in self.listed.items()
        }
        return replace(self, space=replace(self.space, directions=directions), listed=listed)

    @cached_property
    def count(self) -> int:
        return sum(len(self.numbers(site)) for site in self.listed)

    @property
    def level(self) -> str:
        return "feature" if self.space.dictionary_sites else min(site.kind for site in self.listed)

    @cached_property
    def key(self) -> str:
        def content(site: UnitSite) -> list[object]:
            places = self.listed[site].items()
            hashed = [
                (sorted(w.positions), w.inverted, hashlib.sha256(x.tobytes()).hexdigest()) for w, x in places
            ]
            return [site.name, site.identity, sorted(hashed)]

        return digest(self.removed, [*map(content, self.listed)])
