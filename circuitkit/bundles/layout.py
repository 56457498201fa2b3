"""The files of a bundle, and what its `bundle.json` says of the models."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from circuitkit.errors import InputError
from circuitkit.models.locate import Located, locate

FORMAT = 2
STUDY, STORE, PAGE, FACTS, README = "study.yaml", "results", "report.html", "bundle.json", "README.txt"
INSTRUCTIONS = f"""{PAGE} is the report, and {STUDY} the study. {FACTS} has the models' revisions.

To recompute a sample of the results on your own machine, install circuitkit and run

    circuitkit verify THIS-FILE.zip

To query every example's value, unpack this file and run

    circuitkit sql --store {STORE} "FROM scores"
"""


class Pin(NamedTuple):
    """The exact weights that a model of the study means."""

    repository: str  # on the hub, or a folder of the bundle, which starts with ./
    revision: str  # the commit, or the hash of the author's folder

    def located(self, folder: Path) -> Located:
        if self.repository.startswith("./"):
            check_can_be_packed(model := locate(self.repository, None, folder))
            return replace(model, copy_of=self.revision)
        return Located(self.repository, self.revision, self.revision)


def check_can_be_packed(model: Located) -> None:
    if model.base or model.trusts_code:
        raise InputError(
            "a bundle cannot hold a PEFT adapter, or a model that runs code of its own. Merge the adapter "
            "with `merge_and_unload()`, or use a model that transformers has the code for."
        )


def drawn_by() -> dict[str, str]:
    """Return the versions of the libraries that decide how the page's figures look."""
    return {name: version(name) for name in ("matplotlib", "pygraphviz")}
