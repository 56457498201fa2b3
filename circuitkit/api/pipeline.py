"""`Pipeline`: one circuit from Python, on the same steps and store as a study."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from circuitkit.api.graph import Graph
from circuitkit.api.held import HeldModel
from circuitkit.api.pillar_report import PILLARS, PillarReport, chosen
from circuitkit.api.score import Score, scores_of
from circuitkit.circuits.circuit import empty
from circuitkit.devices import check_device
from circuitkit.discovery import METHODS
from circuitkit.discovery.options import DEFAULT_METHOD
from circuitkit.errors import InputError
from circuitkit.files import digest
from circuitkit.flows.executor import KeepingWarm, Submit, load_first_model
from circuitkit.flows.study import evaluate
from circuitkit.interventions import KNOCKOUT_ZERO, MEAN, MEAN_POSITIONAL, PATCHING
from circuitkit.models.locate import Located
from circuitkit.prompts.table import Table, from_python
from circuitkit.sections import validate, word
from circuitkit.statistics import STRONG
from circuitkit.steps.graphs import found_graphs
from circuitkit.steps.run import CallerMemory, Run, new_run
from circuitkit.steps.texts import of_baselines, of_result
from circuitkit.store.places import resolve
from circuitkit.store.records import Fields
from circuitkit.store.texts import by_example
from circuitkit.study.planning import make_plan, plan_discovery
from circuitkit.study.request import Request
from circuitkit.study.schema import (
    CircuitEntry,
    ModelEntry,
    RelatedTaskEntry,
    Split,
    Study,
    TaskEntry,
    intervention_names,
)
from circuitkit.study.tasks import built_in_task

DEFAULT_SPARSITY = 0.3
Circuit = str | PathLike[str] | Graph
Interventions = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


class Pipeline:
    """A model, a task and a circuit. It starts no server.

    `model` is a name, a folder, a study's `model` keys, or a Hugging Face or TransformerLens model that you
    hold, with its `tokenizer`. `task` is a built-in name, a path, a study's
    `task` keys, a list of dicts or a table; `metric`, `columns`, `align`, `literal_answers`, `generate`
    and `pattern` are short for those keys. `circuit` is a built-in name, a path or a `Graph`.
    Results are stored in `output_dir`, under the study `name`.
    """

    def __init__(
        self,
        model: Any,
        task: Any = "ioi",
        circuit: Circuit | None = None,
        output_dir: str | PathLike[str] = "results",
        device: object = None,
        precision: object = None,
        *,
        metric: str | None = None,
        columns: Mapping[str, str] | None = None,
        name: str = "pipeline",
        seed: int = 0,
        quiet: bool = False,
        split: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        chat: bool | Mapping[str, bool | int | str] | None = None,
        align: bool | None = None,
        literal_answers: bool | None = None,
        backend: str | None = None,
        generate: bool | Mapping[str, float] | None = None,
        pattern: str | None = None,
    ) -> None:
        self._held = None if isinstance(model, str | PathLike | Mapping) else HeldModel(model, tokenizer)
        if self._held and (device or precision):
            raise InputError("a model that you hold runs as it is. Remove `device` and `precision`.")
        if tokenizer is not None and not self._held:
            raise InputError("`tokenizer` goes with a model that you hold. Remove it.")
        model = self._held.keys if self._held else model
        self._model = _with(
            ModelEntry, validate(ModelEntry, model), dtype=precision, chat=chat, backend=backend
        )
        self._tables: dict[str, Table] = {}
        self._task = _with(
            TaskEntry,
            self._task_entry(task, "prompts"),
            metric=metric,
            columns=columns,
            align=align,
            literal_answers=literal_answers,
            generate=generate,
            pattern=pattern,
        )
        self._split = validate(Split, split or {}).model_dump(exclude_defaults=True)
        self._device = None if device is None else str(device)
        check_device(self._device)
        self._folder, self._name, self._seed, self._quiet = Path.cwd(), name, seed, quiet
        self._discovered: tuple[Graph, CircuitEntry] | None = None
        self._not_held_out: list[frozenset[str]] = []  # the marks of each discovery that holds no row out
        self._located: dict[str, Located] = {}  # at the last run: `score` does not ask the hub again
        self._reviewed: dict[str, list[str]] = {}  # what `score` has warned of, by the empty circuit's key
        self._last_scored: Fields | None = None  # the record of the last `score`
        self._starts: dict[str, Graph] = {}  # that discovery has been given
        self._report: PillarReport | None = None
        location, self._keeping_warm = resolve(output_dir), KeepingWarm()
        self.circuit, self.output_dir = circuit, location if "://" in location else Path(location)

    @property
    def report(self) -> PillarReport:
        """Return the report of the last `evaluate`."""
        if self._report is None:
            raise InputError("there is no report yet. Call `evaluate()` first.")
        return self._report

    def discover(
        self,
        algorithm: str = DEFAULT_METHOD,
        level: str | None = None,
        n_examples: int | None = None,
        *,
        edges: int | None = None,
        nodes: int | None = None,
        sparsity: float | None = None,
        threshold: float | None = None,
        target: float | None = None,
        greedy: bool = False,
        steps: int | None = None,
        held_out: bool = True,
        start: Circuit | None = None,
        **others: Any,
    ) -> Graph:
        """Score every edge or node on some of the examples, select a circuit, and make it the pipeline's.

        With no size, nodes are pruned to a sparsity of 0.3, and all else to a target F of 0.8. `shrink`
        takes the pipeline's circuit as its `start`, unless given another. `mask` also takes `objective`,
        `intervention` and `avoid`. `mean-difference` and `das` find a direction: they take a `site` and a
        `position`, and no size.
        `evaluate` then scores it on the other examples, unless `held_out` is false.
        """
        given: dict[str, object] = {
            "level": level,
            "n_examples": n_examples,
            "edges": edges,
            "nodes": nodes,
            "sparsity": sparsity,
            "threshold": threshold,
            "target": target,
            "greedy": greedy,
            "steps": steps,
            "held_out": held_out,
        }
        method = METHODS.get(word(algorithm))
        if start is None and method and "start" in method.options:
            start = self.circuit
        if isinstance(start, Graph) and self._discovered and start.found_on & self._discovered[0].found_on:
            given["n_examples"] = n_examples or self._discovered[1].n_examples
        for key, circuit in {"start": start, "avoid": others.pop("avoid", None)}.items():
            if isinstance(circuit, Graph):
                self._starts[_name_of(circuit)] = circuit
            given[key] = circuit and _name_of(circuit)
        given["against"] = self._prompts(others.pop("against", None), "other prompts")
        if method and method.goal == "target" and target is None:
            given["target"] = STRONG
        entry = validate(CircuitEntry, given | others | {"discover": algorithm})
        if not entry.marks_circuit:
            is_whole_nodes = entry.found_level == "node" and not entry.positions
            size = {"sparsity": [DEFAULT_SPARSITY]} if is_whole_nodes else {"target": [STRONG]}
            entry = entry.model_copy(update=size)
        run = self._run(new_run(plan_discovery(self._request(), entry, for_evaluation=True), self._device))
        [discovery] = run.plan.discoveries
        [graph] = map(Graph.of, found_graphs(run, discovery).values())
        self.circuit, self._discovered = graph, (graph, discovery.entry)
        if not discovery.entry.held_out:
            self._not_held_out.append(graph.found_on)
        return graph

    def evaluate(
        self,
        pillars: str | Sequence[str] = PILLARS,
        n_examples: int | None = None,
        intervention: Interventions | None = None,
        *,
        mean: Mapping[str, object] | None = None,
        controls: int | None = None,
        knockouts: bool = False,
        curves: bool = False,
        additions: bool = False,
        beside: Mapping[str, Circuit] | None = None,
        n_stability_runs: int | None = None,
        target_task: Any = None,
        robustness: Any = None,
        fresh: bool = False,
        unrelated: Any = None,
        n_search_examples: int | None = None,
        n_greedy_runs: int | None = None,
        maps: str | Sequence[str] | None = None,
        paths: str | Sequence[str] | None = None,
        attention: bool = False,
        side_effects: Any = None,
        map_tokens: str | None = None,
    ) -> PillarReport:
        """Score the circuit. `pillars` may also name tests of the audit, or be "all".

        `intervention` picks the ablation, or several. `beside` names other circuits,
        such as edits of this one,
        to score on the same examples. `target_task` is for `generalization`. The other options are a study's.
        """
        templated = built_in_task(self._task.path or self._task.name or "") is not None
        interventions, audit = chosen(pillars, intervention, (MEAN_POSITIONAL if templated else MEAN).name)
        graphs = dict(self._starts)
        entries = [
            self._entry(self.circuit, None, graphs),
            *(self._entry(c, n, graphs) for n, c in (beside or {}).items()),
        ]
        request = self._request(
            circuits=entries,
            interventions=interventions,
            n_examples=n_examples,
            mean=mean,
            controls=None if controls is None else {"random": controls},
            knockouts=knockouts,
            additions=additions,
            curves=curves,
            audit=audit,
            n_stability_runs=n_stability_runs,
            robustness=self._tasks(robustness, "robustness"),
            generalization=self._tasks(target_task, "target", RelatedTaskEntry),
            unrelated=self._tasks(unrelated, "unrelated"),
            n_search_examples=n_search_examples,
            n_greedy_runs=n_greedy_runs,
            maps=maps,
            map_tokens=map_tokens,
            paths=paths,
            attention=attention,
            side_effects=self._prompts(side_effects, "side effects"),
        )
        request = replace(request, seen=self._seen([self.circuit, *(beside or {}).values()]))
        named = intervention_names(intervention or [])
        named += [PATCHING.name] * (pillars is not PILLARS and "patching" in pillars)
        unnamed = [name for name in interventions if name not in named]
        plan = make_plan(replace(request, graphs=graphs, chosen=unnamed).afresh(fresh))
        names = [name for name in plan.names if name not in (beside or {})]
        if len(names) != 1:
            raise InputError(
                f"{self.circuit} has {len(names)} circuits, and a pipeline has one. Use `beside`, or a study."
            )
        candidates = [c if c.name in names else replace(c, base=names[0]) for c in plan.candidates]
        plan = replace(plan, candidates=candidates)
        run = self._run(new_run(plan, self._device))
        self._report = PillarReport(request.store, run.run_id, names[0], plan.request.study.interventions)
        return self._report

    def score(
        self,
        circuits: Circuit | Sequence[Circuit] | None = None,
        intervention: str = PATCHING.name,
        *,
        n_examples: int | None = None,
        mean: Mapping[str, object] | None = None,
    ) -> Score | list[Score]:
        """Return F and its interval, for one circuit or a list. The values are stored, as `evaluate`'s are.

        The pipeline keeps the replacements and the last circuit's outputs in memory, so an edit costs little.
        """
        several = isinstance(circuits, list | tuple)
        given: Any = circuits if several else [self.circuit if circuits is None else circuits]
        names, graphs = [*map(_name_of, given)], dict[str, Graph]()
        entries = [
            self._entry(
                replace(circuit, scores={})
                if isinstance(circuit, Graph) and circuit.marks_circuit
                else circuit,
                name,
                graphs,
            )
            for name, circuit in dict(zip(names, given, strict=True)).items()
        ]
        if not entries:
            return []
        keys = {"interventions": [intervention], "n_examples": n_examples, "mean": mean}
        request = replace(self._request(circuits=entries, **keys), seen=self._seen(given))
        plan = make_plan(replace(request, graphs=graphs, located=self._located))
        [setting], [name] = plan.settings, request.study.interventions
        setting.task.require_pairs("F, which `score` returns,")
        subject = setting.keys.result(empty(setting.model.card.shape), name)
        recalled = CallerMemory(self._last_scored, self._reviewed.get(subject))
        run = self._run(new_run(plan, self._device, recalled=recalled), self._keeping_warm)
        self._reviewed[subject], self._last_scored = run.log.warnings, run.log.record
        scores = scores_of(run)
        return [scores[name] for name in names] if several else scores[names[0]]

    def generate(
        self,
        prompts: Any,
        circuit: Circuit | None = None,
        intervention: str | Mapping[str, float] | None = None,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0,
        mean: Mapping[str, object] | None = None,
    ) -> list[str]:
        """Return the new text after each prompt. `prompts` is a text, a list of them, or rows as for `task`.

        With no `intervention`, the texts are the unmodified model's. With one, such as "knockout-zero" or
        "steer 2", `circuit` defaults to the pipeline's. The texts are stored, so the same call is then free.
        """
        if circuit is not None and intervention is None:
            raise InputError('say what to do with the circuit, as in `intervention="knockout-zero"`.')
        task: dict[str, object] = {"generate": {"max_new_tokens": max_new_tokens, "temperature": temperature}}
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if isinstance(prompts, list | tuple) and any(isinstance(x, str) and not x.strip() for x in prompts):
            raise InputError("one of the prompts is empty. Fill it in, or remove it.")
        task |= {"path": self._prompts(prompts, "generated"), "metric": "changed"}
        graphs, keys = (
            dict[str, Graph](),
            {"task": [task], "interventions": [KNOCKOUT_ZERO.name], "mean": mean},
        )
        if intervention is not None:
            given = self.circuit if circuit is None else circuit
            entry = self._entry(given, _name_of(given), graphs) | {"held_out": False}
            keys |= {"circuits": [entry], "interventions": intervention}
        request = replace(self._request(**keys), name=f"{self._name}-texts", graphs=graphs)
        plan = make_plan(replace(request, located=self._located))
        if len(plan.names) > 1 or len(request.study.interventions) > 1:
            raise InputError("this generates with one circuit and one intervention. Call it once for each.")
        run = self._run(new_run(plan, self._device))
        own = [result for result in run.log.scored if result.variant.role == "circuit"]
        texts = (of_result(own[0]) if own else of_baselines(plan.settings[0]))[0]
        return [drawn[0] for _, drawn in sorted(by_example(run.folder, texts.files).items())]

    def _prompts(self, given: Any, name: str) -> str | None:
        """Return the path of a file of prompts, or the name under which these are handed to the run."""
        if given is None or isinstance(given, str | PathLike):
            return None if given is None else fspath(given)
        self._tables[name] = from_python(given, name)
        return name

    def _run(self, run: Run, submit: KeepingWarm | None = None) -> Run:
        with self._held.lending() if self._held else nullcontext():
            load_first_model(run, self._quiet)
            evaluate(run, submit or Submit(), quiet=self._quiet or submit is not None)
        self._located = {model.label: model.located for model in run.plan.models if model.located.commit}
        if run.log.failures:
            first = run.log.failures[0]
            raise ArithmeticError(f"{first.circuit} under {first.intervention}: {first.cause}")
        return run

    def _entry(self, circuit: Circuit | None, name: str | None, graphs: dict[str, Graph]) -> dict[str, Any]:
        """A graph from no file is named by its content, so that a store's history tells graphs apart."""
        if circuit is None:
            raise InputError("there is no circuit. Pass `circuit=...`, or call `discover()` first.")
        if not isinstance(circuit, Graph):
            return {"path": fspath(circuit), "name": name}
        if self._discovered and self._discovered[0] is circuit and not name:
            entry = self._discovered[1]
            return entry.model_dump(exclude_defaults=True) | {"background": entry.kept_beside}
        name = name or circuit.name or _name_of(circuit)
        graphs[key := f"graph {len(graphs)}"] = circuit
        return {"path": key, "name": name, "held_out": bool(self._seen([circuit]))}

    def _seen(self, circuits: Sequence[Circuit | None]) -> frozenset[str]:
        """Return the marks of the pairs that any of these graphs was found on. Files are read by the plan."""
        marks = (circuit.found_on for circuit in circuits if isinstance(circuit, Graph))
        return frozenset[str]().union(*(circuit for circuit in marks if circuit not in self._not_held_out))

    def _tasks(self, given: Any, name: str, kind: type[TaskEntry] = TaskEntry) -> list[TaskEntry] | None:
        """Return a task in any form that the pipeline takes, or a list of names, paths and keys."""
        if given is None:
            return None
        several = isinstance(given, list | tuple) and all(map(_names_a_task, given))
        return [self._task_entry(task, name, kind) for task in (given if several else [given])]

    def _task_entry(self, task: Any, name: str, kind: type[TaskEntry] = TaskEntry) -> TaskEntry:
        if not _names_a_task(task):
            self._tables[name], task = from_python(task), name
        return validate(kind, task)

    def _request(self, **keys: object) -> Request:
        usual = {"model": [self._model], "task": [self._task], "seed": self._seed, "split": self._split}
        study, lent = (
            validate(Study, usual | keys),
            {self._model.name: self._held.read(self._model.backend)} if self._held else {},
        )
        return Request(
            self._name,
            study,
            self._folder,
            resolve(self.output_dir),
            tables=self._tables,
            models=lent,
            graphs=self._starts,
            together=True,
        )


def _name_of(circuit: Circuit | None) -> str:
    """Two circuits that differ have different names."""
    if not isinstance(circuit, Graph):
        return "" if circuit is None else fspath(circuit)
    lists = [circuit.nodes, circuit.edges, circuit.removed, *filter(None, [circuit.background])]
    sources = [(site, str(one)) for site, one in sorted(circuit.dictionaries.items())]
    sources += [("directions", circuit.directions.identity)] if circuit.directions else []
    content = digest(*(None if names is None else sorted(names) for names in lists), *sources)
    return f"{circuit.name or 'circuit'}-{content[:8]}"


def _names_a_task(task: Any) -> bool:
    """Say whether this is a name, a path or a study's `task` keys, and not the prompts themselves."""
    if not isinstance(task, Mapping):
        return isinstance(task, str | PathLike)
    return "clean" not in task and any(isinstance(task.get(key), str | PathLike) for key in ("path", "name"))


def _with(section: Any, entry: Any, **extra: object) -> Any:
    """Return `entry` with the keyword arguments that were given beside it."""
    given = {key: value for key, value in extra.items() if value is not None}
    for key in given:
        if key in entry.model_fields_set:
            raise InputError(f"`{key}` is given twice, among the keys and as an argument. Keep one.")
    return validate(section, entry.model_dump(exclude_unset=True) | given)
