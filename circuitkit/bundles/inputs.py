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
from circuitkit.circuits.export import as_data, as_plain_list
from circuitkit.circuits.formats import read_graph
from circuitkit.circuits.units import Dictionary, dictionaries_of
from circuitkit.discovery.options import CIRCUIT_KEYS
from circuitkit.errors import InputError
from circuitkit.files import write_text
from circuitkit.metrics.sources import MetricSource, module_file
from circuitkit.models import dictionaries
from circuitkit.prompts.formats import read_table
from circuitkit.prompts.table import as_typed
from circuitkit.study.circuits import find_files
from circuitkit.study.plan import Plan
from circuitkit.study.tasks import built_in_task

TASK_KEYS = ("task", "robustness", "generalization", "unrelated")
Keys = dict[str, Any]


@dataclass
class Packer:
    plan: Plan
    folder: Path
    copies: dict[str, str] = field(default_factory=dict)  # a packed model's name -> its original's identity
    _targets: dict[Path, Path] = field(default_factory=dict)  # by the file that is copied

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
        for site, dictionary in dictionaries_of(entry.get("dictionaries", {})).items():
            entry["dictionaries"][site] = self._dictionary(
                dictionary.starting_at(self.plan.request.folder)
            ).as_data()
        if entry.get("against"):
            entry["against"] = self._prompts(entry["against"], self._encoding)
        for key in CIRCUIT_KEYS:
            if entry.get(key) and entry[key] not in self.plan.names:
                [entry[key]] = self._circuits(entry[key])
        return (
            [entry | {"path": path} for path in self._circuits(entry["path"])]
            if entry.get("path")
            else [entry]
        )

    def _circuits(self, text: str) -> list[str]:
        """They are written anew, without their comments and descriptions."""
        paths = find_files(self.plan.request, text, lambda warning: None)  # planning has warned
        if paths[0] in data.files("circuits").values():
            return [text]
        for path in paths:
            graph = read_graph(path)
            moved = {site: self._dictionary(one, "../..") for site, one in graph.dictionaries.items()}
            graph = replace(graph, dictionaries=moved) if moved else graph
            data_there = as_plain_list(graph) if graph.mlps_assumed else as_data(graph)
            write_text(
                self.folder / self._target(path, f"{path.stem}.json"), json.dumps(data_there, indent=1)
            )
        return [self._target(path, f"{path.stem}.json").as_posix() for path in paths]

    def _dictionary(self, dictionary: Dictionary, root: str = ".") -> Dictionary:
        """Copy a dictionary.

        `root` is the bundle's folder, from the file that names it. A release stays as it is named.
        """
        if not dictionary.folder:
            return dictionary
        target = Path("dictionaries", dictionaries.facts_of(dictionary).identity)
        if not (self.folder / target).exists():
            dictionaries.save(dictionary, self.folder / target)
        return Dictionary((root / target).as_posix())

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
