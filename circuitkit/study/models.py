"""A study's models, each pinned to exact weights and given a name of its own."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from circuitkit.circuits.graph import Graph
from circuitkit.errors import InputError, at
from circuitkit.files import digest
from circuitkit.models.card import Card, describe
from circuitkit.models.chat import render, rendered
from circuitkit.models.families import backend_for
from circuitkit.models.fitting import Warn, with_units
from circuitkit.models.locate import Located, locate
from circuitkit.models.placement import Loading
from circuitkit.prompts.chat import Render
from circuitkit.study.request import Request
from circuitkit.study.schema import ModelEntry

_OPTIONS = ("dtype", "process_weights", "prepend_bos", "chat", "backend")


@dataclass(frozen=True, eq=False)
class Model:
    label: str
    located: Located
    entry: ModelEntry
    card: Card = field(repr=False)
    names: tuple[str, ...]  # as it was typed, and what that stands for
    backend: str  # fast or general. It is in no key.
    render: Render | None = None  # its chat template, if the study asks for it

    @property
    def key(self) -> list[str]:
        return [self.located.revision, self.entry.dtype]

    def fitted(self, graph: Graph, warn: Warn = lambda warning: None) -> Graph:
        """Return the graph with its units checked.

        Planning has passed `warn` for every graph that a run fits.
        """
        return with_units(graph, self.names, self.card, warn)

    @property
    def loading(self) -> Loading:
        return Loading(self.located, self.entry.dtype, self.backend, self.entry.limits)

    @property
    def norms_key(self) -> str:
        return digest(self.key, "weight norms")


def plan_models(request: Request) -> list[Model]:
    pinned = [(entry, pin or None) for entry in request.study.model for pin in entry.revision or [""]]
    names = [f"{entry.name}@{revision}" if revision else entry.name for entry, revision in pinned]
    counts = Counter(names)
    models: dict[str, Model] = {}
    for name, (entry, revision) in zip(names, pinned, strict=True):
        settings = {key: getattr(entry, key) for key in _OPTIONS}
        changed = [key for key, value in settings.items() if value != ModelEntry.model_fields[key].default]
        changed += ["prepend_bos"] if entry.chat and entry.bos else []
        options = ", ".join(f"{key}={str(settings[key]).lower()}" for key in changed)
        label = f"{name} ({options})" if counts[name] > 1 and options else name
        if label in models:
            raise InputError(f"the model `{label}` is listed twice. Keep one.")
        arguments = entry.chat if isinstance(entry.chat, dict) else {}
        if lent := request.models.get(entry.name):
            located, card, template = lent.located, lent.card, partial(render, lent.tokenizer, arguments)
        else:
            located = request.located.get(label) or locate(
                entry.name, revision, request.folder, entry.trust_remote_code
            )
            with at(f"model {name}"):
                card, template = describe(located), partial(rendered, located, arguments)
        known_as = (lent.name,) if lent else (entry.name, located.source)
        with at(f"model {name}"):
            backend = backend_for(
                entry.backend, card.why_not_fast if entry.limits is None else "`device_map`"
            )
        models[label] = Model(
            label, located, entry, card, known_as, backend, template if entry.chat else None
        )
    return list(models.values())
