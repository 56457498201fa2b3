"""Copying what a study reads into a bundle's folder, and writing the study again to read it there."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from circuitkit import data
from circuitkit.bundles.model_folder import write_model
from circuitkit.circuits.attribution_graphs import Reading
from circuitkit.circuits.export import as_data, as_plain_list
from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.units import Dictionary, at_each_site
from circuitkit.discovery.options import CIRCUIT_KEYS
from circuitkit.errors import InputError
from circuitkit.files import digest, write_text
from circuitkit.metrics.sources import MetricSource, module_file
from circuitkit.models import dictionaries, transcoders
from circuitkit.models.transcoder_files import is_transcoders
from circuitkit.prompts.formats import read_table
from circuitkit.prompts.table import as_typed
from circuitkit.sections import validate
from circuitkit.study.circuits import find_files, read_for
from circuitkit.study.plan import Plan
from circuitkit.study.schema import CircuitEntry
from circuitkit.study.tasks import built_in_task

TASK_KEYS = ("task", "robustness", "generalization", "unrelated")
Keys = dict[str, Any]


@dataclass
class Packer:
    plan: Plan
    folder: Path
    copies: dict[str, str] = field(default_factory=dict)  # a packed model's name -> its original's identity
    _targets: dict[Path, Path] = field(default_factory=dict)  # by the file that is copied
    _saved: set[Dictionary] = field(default_factory=set)  # the layers of transcoders

    def study(self) -> Keys:
        """Return its keys, with each path changed to that of its copy."""
        request = self.plan.request
        keys: Keys = request.study.model_dump(mode="json", exclude_unset=True) | {"name": request.name}
        if request.chosen:  # they are chosen again, and left out where they do not apply
            del keys["interventions"]
        keys = {key: value for key, value in keys.items() if key not in ("store", "expect")}
        for entry in keys["model"]:
            if (request.path(entry["name"]) / "config.json").is_file():
                entry["name"] = self._model(entry["name"])
        for key in TASK_KEYS:
            for entry in keys.get(key, ()):
                self._task(entry, "utf-8" if key == "task" else self._encoding)
        if path := keys.get("mean", {}).get("path"):
            keys["mean"]["path"] = self._prompts(path, self._encoding)
        if path := keys.get("side_effects"):
            keys["side_effects"] = self._prompts(path, self._encoding)
        circuits = [packed for entry in keys.get("circuits", ()) for packed in self._entries(entry)]
        for source in {task.metric.source for task in self.plan.tasks if task.metric.source}:
            self._metric(source)
        return keys | {"circuits": list({json.dumps(entry): entry for entry in circuits}.values())}

    @property
    def _encoding(self) -> str:
        """Return the first task's encoding, which other prompt files have unless they give their own."""
        return self.plan.request.study.task[0].encoding

    def _target(self, source: Path, name: str) -> Path:
        """Each file keeps its stem, which names its task or circuit, in the first folder that is free."""
        if source not in self._targets:
            taken = {str(target).casefold() for target in self._targets.values()}
            places = (Path("inputs", str(number), name) for number in count(1))
            self._targets[source] = next(place for place in places if str(place).casefold() not in taken)
        return self._targets[source]

    def _model(self, typed: str) -> str:
        """The copy has the name that was typed, and not that of a link's target."""
        models, path = [model for model in self.plan.models if model.entry.name == typed], Path(typed)
        target = self._target(self.plan.request.path(typed), path.name.strip(".~") or "model")
        if (name := f"./{target.as_posix()}") not in self.copies:
            write_model(models[0].located, self.folder / target, any(model.render for model in models))
            self.copies[name] = models[0].located.revision
        return name

    def _task(self, entry: Keys, encoding: str) -> None:
        key = "path" if entry.get("path") else "name"
        if not built_in_task(entry[key]):
            entry[key] = self._prompts(entry[key], entry.pop("encoding", encoding))
        if entry.get("circuit"):
            [entry["circuit"]] = self._circuits(entry["circuit"])

    def _prompts(self, text: str, encoding: str) -> str:
        """Only the cells are taken: a title above them, or a workbook's properties, may name the author."""
        source = self.plan.request.path(text)
        headers = {name for task in self.plan.tasks for name in task.prompt_headers}
        table, target = read_table(source, encoding, headers), self._target(source, f"{source.stem}.jsonl")
        lines = (json.dumps({as_typed(name): cell for name, cell in row.cells.items()}) for row in table.rows)
        write_text(self.folder / target, "\n".join(lines) + "\n")
        return target.as_posix()

    def _entries(self, entry: Keys) -> list[Keys]:
        """Make an entry for each file that it matches."""
        given = validate(CircuitEntry, entry)
        if given.discover and given.given_dictionaries:
            entry["dictionaries"] = {
                site: self._dictionary(one.starting_at(self.plan.request.folder), site).as_data()
                for site, one in given.given_dictionaries.items()
            }
        read_with = ("transcoders", *Reading._fields) if given.path else ("transcoders",)
        entry = {key: value for key, value in entry.items() if key not in read_with}
        if entry.get("against"):
            entry["against"] = self._prompts(entry["against"], self._encoding)
        for key in CIRCUIT_KEYS:
            if entry.get(key) and entry[key] not in self.plan.names:
                [entry[key]] = self._circuits(entry[key])
        return (
            [entry | {"path": path} for path in self._circuits(entry["path"], given)]
            if entry.get("path")
            else [entry]
        )

    def _circuits(self, text: str, entry: CircuitEntry | None = None) -> list[str]:
        """They are written anew, without their comments and descriptions, and as their entry reads them."""
        request, targets = self.plan.request, []
        paths = find_files(request, text, lambda warning: None)  # planning has warned
        if paths[0] in data.files("circuits").values() and not (entry and entry.transcoders):
            return [text]
        for path in paths:
            graph = read_for(entry, path, request.folder) if entry else read_graph(path)
            moved = {site: self._dictionary(one, site, "../..") for site, one in graph.dictionaries.items()}
            graph = replace(graph, dictionaries=moved) if moved else graph
            is_plain = graph.mlps_assumed and not moved
            content = json.dumps(as_plain_list(graph) if is_plain else as_data(graph), indent=1)
            targets.append(self._target(path / digest(content), f"{path.stem}.json").as_posix())
            write_text(self.folder / targets[-1], content)
        return targets

    def _dictionary(self, dictionary: Dictionary, site: str, root: str = ".") -> Dictionary:
        """Copy a dictionary.

        `root` is the bundle's folder, from the file that names it. One on the hub stays as it is named.
        """
        if not dictionary.folder:
            return dictionary
        if is_transcoders(dictionary):
            return self._transcoders(dictionary, site, root)
        target = Path("dictionaries", dictionaries.facts_of(dictionary).identity)
        if not (self.folder / target).exists():
            dictionaries.save(dictionary, self.folder / target)
        return Dictionary((root / target).as_posix())

    def _transcoders(self, dictionary: Dictionary, site: str, root: str) -> Dictionary:
        """Copy the layers of a set that stand at this site. The copy names no model but by its last name."""
        target = self._target(Path(str(dictionary.folder)), "transcoders")
        for model in self.plan.models:
            for name in at_each_site({site: dictionary}, model.card.shape):
                if (layer := dictionary._replace(layer=int(name[1:]))) not in self._saved:
                    transcoders.save(layer, self.folder / target)
                    self._saved.add(layer)
        return Dictionary((root / target).as_posix(), other_model=dictionary.other_model)

    def _metric(self, source: MetricSource) -> None:
        """Its files keep their places beside the study, where its imports look for them."""
        root = Path(source.root)
        if root.name in ("site-packages", "dist-packages"):  # the reader installs it
            return
        modules = filter(None, (module_file(root, module) for module in source.modules))
        for path in (*modules, *(Path(os.path.normpath(root / name)) for name, _, _ in source.files)):
            if not path.is_relative_to(root):
                raise InputError(
                    f"a metric reads {path}, outside its own folder. Move it there, and run again."
                )
            (target := self.folder / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
