"""Plain lists of names, as papers give them. A paper that lists only heads has left every MLP in place."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from circuitkit.circuits.graph import Graph
from circuitkit.circuits.names import is_unit
from circuitkit.circuits.units import EVERY_MLP
from circuitkit.errors import InputError

MOST_HEADS = 256  # in one layer, with room to spare
N_NAMED = 3
_LAYER_AND_NUMBER = re.compile(r"\s*\(?([0-9]{1,4})\s*[.,]\s*([0-9]{1,9})\)?\s*")


def plain_list(names: Collection[str], classes: Mapping[str, Collection[str]] | None = None) -> Graph:
    """A list of nothing but heads gets every MLP as background."""
    graph = Graph.listing(names)
    if classes:
        graph = replace(
            graph, groups={name: [x.partition("@")[0] for x in some] for name, some in classes.items()}
        )
    if graph.nodes and all(name.startswith("a") and not is_unit(name) for name in graph.nodes):
        return replace(graph, background=[EVERY_MLP], mlps_assumed=True)
    return graph


def check_not_neurons(names: Iterable[str]) -> None:
    """`11.4` is a head, and `11.1611` cannot be one."""
    pairs = [(int(x[1]), int(x[2])) for x in map(_LAYER_AND_NUMBER.fullmatch, names) if x]
    if beyond := [(layer, number) for layer, number in pairs if number >= MOST_HEADS][:N_NAMED]:
        typed = ", ".join(f"{layer}.{number}" for layer, number in beyond)
        neurons = ", ".join(f"`m{layer}.n{number}`" for layer, number in beyond)
        raise InputError(
            f"numbers such as {typed} look like neurons, since no model has that many heads in a layer. "
            f"Write each neuron with its MLP: {neurons}."
        )
