"""A plan while it is being made."""

from dataclasses import dataclass, field

from circuitkit.errors import InputError, shown
from circuitkit.study.discovery import Discovery
from circuitkit.study.models import Model
from circuitkit.study.notes import Notes
from circuitkit.study.request import Request
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import Candidate


@dataclass
class Draft:
    """What has been planned so far."""

    request: Request
    notes: Notes
    models: list[Model]
    settings: list[Setting] = field(default_factory=list)
    discoveries: list[Discovery] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # of each circuit, by its name

    def take_name(self, name: str, origin: str) -> None:
        if name in self.origins:
            raise InputError(
                f"two circuits are named {shown(name)}: {self.origins[name]} and {origin}. Rename one, or "
                "give its entry a `name`."
            )
        self.origins[name] = origin
