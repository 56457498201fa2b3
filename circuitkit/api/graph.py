"""The public `Graph`: a circuit by name that can also be read, written, combined and drawn."""

import json
import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from circuitkit.circuits import algebra, graph
from circuitkit.circuits.attribution_graphs import Reading
from circuitkit.circuits.export import FORMATS
from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.units import with_transcoders
from circuitkit.errors import InputError, choices
from circuitkit.files import write_bytes, write_text
from circuitkit.models.card import describe
from circuitkit.models.locate import locate
from circuitkit.report.graphs.picture import Picture

if TYPE_CHECKING:
    from circuitkit.report.figures.canvas import Panel

PICTURES = (".svg", ".pdf", ".png")


class Graph(graph.Graph):
    __doc__ = graph.Graph.__doc__

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        *,
        transcoders: Any = None,
        pinned: bool | None = None,
        pins: str | None = None,
        positions: bool | None = None,
    ) -> Self:
        """Read a circuit file of any format. The keywords are a study's, for an attribution graph."""
        read = cls.of(read_graph(Path(path), Reading(pinned, pins, positions)))
        if transcoders is None:
            return read
        given = with_transcoders(read.dictionaries, transcoders)
        return replace(read, dictionaries={site: x.starting_at(Path.cwd()) for site, x in given.items()})

    from_json = from_file

    @classmethod
    def from_store(
        cls,
        store: str | PathLike[str],
        circuit: str,
        *,
        study: str | None = None,
        model: str | None = None,
        task: str | None = None,
        run: str | None = None,
    ) -> Self:
        """Return a circuit that a study scored, as the study listed it, with its edges' scores."""
        from circuitkit.store.circuits import stored_circuit

        return cls.of(stored_circuit(store, circuit, {"study": study, "model": model, "task": task}, run))

    def to_json(
        self, path: str | PathLike[str], format: str = "circuitkit", model: str | None = None
    ) -> None:
        """Write our JSON, or with `format="eap-ig"` EAP-IG's. `model` names the model that it is for.

        Any directions go into a .npy file beside it.
        """
        start = Path(path).resolve().parent
        dictionaries = {
            site: one._replace(folder=one.folder and os.path.relpath(one.folder, start))
            for site, one in self.dictionaries.items()
        }
        text = (replace(self, dictionaries=dictionaries) if dictionaries else self).json(format, model)
        if self.directions:
            self.directions.save(array := Path(path).with_suffix(".directions.npy"))
            text = json.dumps(json.loads(text) | {"directions": array.name}, indent=1) + "\n"
        write_text(Path(path), text)

    def json(self, format: str = "circuitkit", model: str | None = None) -> str:
        if format not in FORMATS:
            raise InputError(f"unknown format {format!r}. {choices(format, FORMATS)}")
        written = self
        if model is not None:
            card = describe(locate(model, None, Path()))
            if self.marks_circuit or self.shape:
                (self if self.marks_circuit else self.top_n(0)).fit(card.shape, card.d_model)
            written = replace(self, shape=card.shape, d_model=card.d_model)
        return json.dumps(FORMATS[format](written), indent=1) + "\n"

    @property
    def node_names(self) -> set[str]:
        """Return the heads, MLPs and units that it keeps, also where it is a circuit of edges."""
        return algebra.node_names(self)

    def __or__(self, other: graph.Graph) -> Self:
        return algebra.union(self, other) if isinstance(other, graph.Graph) else NotImplemented

    def __and__(self, other: graph.Graph) -> Self:
        return algebra.intersection(self, other) if isinstance(other, graph.Graph) else NotImplemented

    def __sub__(self, other: graph.Graph) -> Self:
        return algebra.difference(self, other) if isinstance(other, graph.Graph) else NotImplemented

    def draw(self, path: str | PathLike[str]) -> None:
        """Write a picture of the circuit."""
        if (suffix := Path(path).suffix.lower()) not in PICTURES:
            raise InputError(f"{path}: a picture's name ends in {' or '.join(PICTURES)}. Change it.")
        write_bytes(Path(path), self._picture(self.name or Path(path).stem).render(suffix[1:]))

    def _repr_svg_(self) -> str | None:
        drawable = self.nodes is not None or self.edges is not None or (self.marks_circuit and self.shape)
        return self._picture(self.name or repr(self)).svg if drawable else None

    def _picture(self, title: str) -> "Panel":
        from circuitkit.report.figures.canvas import label  # matplotlib is slow to import
        from circuitkit.report.figures.drawing import picture_panel

        return picture_panel(
            "circuit", label(title), Picture.of(self, {} if self.scores_edges else self.scores)
        )
