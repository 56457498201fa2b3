"""The public `Graph`: a circuit by name that can also be read from a file and written to one."""

import json
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Self

from circuitkit.circuits import graph
from circuitkit.circuits.export import FORMATS
from circuitkit.circuits.formats import read_graph
from circuitkit.errors import InputError, choices
from circuitkit.files import write_text
from circuitkit.models.card import describe
from circuitkit.models.locate import locate


class Graph(graph.Graph):
    __doc__ = graph.Graph.__doc__

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """Read a circuit file of any supported format."""
        return cls.of(read_graph(Path(path)))

    from_json = from_file

    def to_json(
        self, path: str | PathLike[str], format: str = "circuitkit", model: str | None = None
    ) -> None:
        """Write our JSON, or with `format="eap-ig"` EAP-IG's. `model` names the model that it is for."""
        if format not in FORMATS:
            raise InputError(f"unknown format {format!r}. {choices(format, FORMATS)}")
        written = self
        if model is not None:
            card = describe(locate(model, None, Path()))
            if self.marks_circuit or self.shape:
                (self if self.marks_circuit else self.top_n(0)).fit(card.shape, card.d_model)
            written = replace(self, shape=card.shape, d_model=card.d_model)
        write_text(Path(path), json.dumps(FORMATS[format](written), indent=1) + "\n")
