"""`Pipeline` and `evaluate_circuit`: one circuit from Python, on the same steps and store as a study."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from circuitkit.api.config import Config
from circuitkit.api.graph import Graph
from circuitkit.api.pillar_report import PILLARS, PillarReport, interventions_for
from circuitkit.devices import check_device
from circuitkit.discovery.options import DEFAULT_METHOD
from circuitkit.errors import InputError
from circuitkit.flows.executor import Submit, load_first_model
from circuitkit.flows.study import evaluate
from circuitkit.interventions import MEAN, MEAN_POSITIONAL
from circuitkit.prompts.table import Table, from_python
from circuitkit.sections import validate
from circuitkit.steps.run import Run
from circuitkit.store.places import resolve
from circuitkit.store.statistics import STRONG
from circuitkit.study.plan import Plan, make_plan, plan_discovery
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry, ModelEntry, Study, TaskEntry
from circuitkit.study.tasks import built_in_task

DEFAULT_SPARSITY = 0.3
_PROMPTS, _CIRCUIT = "prompts", "circuit"  # the names of what is handed over in place of a file


class Pipeline:
    """A model, a task and a circuit. It starts no server.

    `model` is a name, a folder, or a study's `model` keys. `task` is a built-in name, a path, a study's
    `task` keys, a list of dicts or a table; `metric` and `columns` are short for those keys. `circuit` is
    a built-in name, a path or a `Graph`. Results are stored in `output_dir`, under the study `name`.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Mapping[str, Any],
        task: Any = "ioi",
        circuit: str | PathLike[str] | Graph | None = None,
        output_dir: str | PathLike[str] = "results",
        device: object = None,
        precision: object = None,
        *,
        metric: str | None = None,
        columns: Mapping[str, str] | None = None,
        name: str = "pipeline",
        seed: int = 0,
        quiet: bool = False,
    ) -> None:
        self._model = _with(ModelEntry, validate(ModelEntry, model), dtype=precision)
        self._tables: dict[str, Table] = {}
        if not (isinstance(task, str | PathLike) or (isinstance(task, Mapping) and _names_a_file(task))):
            self._tables[_PROMPTS], task = from_python(task), _PROMPTS
        self._task = _with(TaskEntry, validate(TaskEntry, task), metric=metric, columns=columns)
        self._device = None if device is None else str(device)
        check_device(self._device)
        self._folder, self._name, self._seed, self._quiet = Path.cwd(), name, seed, quiet
        self._discovered: tuple[Graph, dict[str, Any]] | None = None
        self._report: PillarReport | None = None
        location = resolve(output_dir)
        self.circuit, self.output_dir = circuit, location if "://" in location else Path(location)

    @property
    def report(self) -> PillarReport:
        """Of the last `evaluate`."""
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
        **others: Any,
    ) -> Graph:
        """Score every edge or node on the first examples, select a circuit, and make it the pipeline's.

        With no size, nodes are pruned to a sparsity of 0.3, and edges to a target F of 0.8.
        `evaluate` then scores it on the examples that follow, unless `held_out` is false.
        """
        given = {key: value for key, value in locals().items() if key in CircuitEntry.model_fields}
        entry = validate(CircuitEntry, given | others | {"discover": algorithm})
        if not entry.picks:
            size = {"sparsity": [DEFAULT_SPARSITY]} if entry.finds_nodes else {"target": [STRONG]}
            entry = entry.model_copy(update=size)
        run = self._run(plan_discovery(self._request(), entry, for_evaluation=True))
        [found] = run.plan.findings
        [graph] = map(Graph.of, run.found_graphs(found).values())
        self.circuit, self._discovered = graph, (graph, found.entry.model_dump(exclude_defaults=True))
        return graph

    def evaluate(
        self,
        pillars: str | Sequence[str] = PILLARS,
        n_examples: int | None = None,
        intervention: str | None = None,
        *,
        mean: Mapping[str, str] | None = None,
        controls: int | None = None,
        knockouts: bool = False,
        curves: bool = False,
    ) -> PillarReport:
        """Score the circuit. `intervention` picks the ablation; the other options are a study's."""
        templated = built_in_task(self._task.path or self._task.name or "") is not None
        interventions = interventions_for(
            pillars, intervention, (MEAN_POSITIONAL if templated else MEAN).name
        )
        request = self._request(
            circuits=[self._circuit_entry()],
            interventions=interventions,
            n_examples=n_examples,
            mean=mean,
            controls=None if controls is None else {"random": controls},
            knockouts=knockouts,
            curves=curves,
        )
        run = self._run(make_plan(request))
        for failure in run.plan.failures:
            raise ArithmeticError(f"{failure['circuit']} under {failure['intervention']}: {failure['cause']}")
        self._report = PillarReport(request.store, run.run_id)
        return self._report

    def _run(self, plan: Plan) -> Run:
        load_first_model(run := Run(plan, self._device), self._quiet)
        evaluate(run, Submit(), self._quiet)
        return run

    def _circuit_entry(self) -> object:
        if self.circuit is None:
            raise InputError("there is no circuit. Pass `circuit=...`, or call `discover()` first.")
        if not isinstance(self.circuit, Graph):
            return fspath(self.circuit)
        if self._discovered and self._discovered[0] is self.circuit:
            return self._discovered[1]
        return _CIRCUIT

    def _request(self, **keys: object) -> Request:
        study = validate(Study, {"model": [self._model], "task": [self._task], "seed": self._seed, **keys})
        graphs = {_CIRCUIT: self.circuit} if isinstance(self.circuit, Graph) else {}
        return Request(self._name, study, self._folder, resolve(self.output_dir), self._tables, graphs)


def evaluate_circuit(config: Mapping[str, Any]) -> PillarReport:
    """`Pipeline` from one dict: `model`, `task`, `circuit` or `discovery`, and `eval`."""
    keys = validate(Config, config)
    search = keys.discovery
    task = keys.task if keys.task is not None else search and search.task
    pipe = Pipeline(
        keys.model, task, keys.circuit, keys.output_dir, keys.device, keys.precision, seed=keys.seed
    )
    interventions_for(keys.eval.pillars, keys.eval.intervention, MEAN.name)  # refuse before discovery's work
    if search:
        pipe.discover(**{key: value for key, value in search if key != "task" and value is not None})
    return pipe.evaluate(**dict(keys.eval))


def _names_a_file(task: Mapping[str, Any]) -> bool:
    """Whether this is a study's `task` keys, not a dict of columns."""
    return "clean" not in task and any(isinstance(task.get(key), str | PathLike) for key in ("path", "name"))


def _with(section: Any, entry: Any, **extra: object) -> Any:
    """`entry` with the keyword arguments that were given beside it."""
    given = {key: value for key, value in extra.items() if value is not None}
    for key in given.keys() & entry.model_fields_set:
        raise InputError(f"`{key}` is given twice, among the keys and as an argument. Keep one.")
    return validate(section, entry.model_dump(exclude_unset=True) | given)
