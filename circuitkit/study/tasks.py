"""A study's tasks, read once and tokenized for each model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from circuitkit.audit import AUDIT
from circuitkit.data import tasks as built_in
from circuitkit.errors import InputError, at, choices, shown
from circuitkit.metrics.spec import ANSWERS, BUILT_IN, MetricSpec, Reads, find_metric, for_generation
from circuitkit.prompts import chat
from circuitkit.prompts.columns import find_columns, has_pairs, has_role, names_for
from circuitkit.prompts.decoding import Decoding
from circuitkit.prompts.encode import UNSCORED_ANSWER, Encoder
from circuitkit.prompts.formats import read_table
from circuitkit.prompts.table import Table, column_name
from circuitkit.store.folder import Folder
from circuitkit.store.metrics import first_reads, renewals
from circuitkit.study.models import Model
from circuitkit.study.request import Request
from circuitkit.study.schema import TaskEntry

Warn = Callable[[str], None]
# With no metric named: for answers of one token, and for longer ones. On one token the two are equal.
ONE_TOKEN_METRIC, WHOLE_METRIC = BUILT_IN["logit_diff"], BUILT_IN["answer_logprob_diff"]


@dataclass(frozen=True, eq=False)
class Task:
    label: str
    entry: TaskEntry
    metric: MetricSpec
    prompts: Table | str  # or the name of a built-in task, which is drawn for each tokenizer

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.prompts, str) or has_pairs(self.prompts, self.entry.columns)

    def require_pairs(self, user: str) -> None:
        if isinstance(self.prompts, Table) and not self.has_pairs:
            raise InputError(
                f"{self.prompts.source}: {user} needs a corrupt prompt for each clean one, and there is no "
                "column `corrupt`. Add one, map yours in `task.columns`, or leave this out."
            )

    def require_answers(self, user: str) -> None:
        """Refuse a task whose metric is of whole texts."""
        if self.metric.reads is not Reads.ANSWER:
            raise InputError(
                f"{user} needs a metric of the next token, and `{self.metric.name}` reads "
                f"{self.metric.reads.value}. Use a task with answers for that."
            )

    @property
    def prompt_headers(self) -> list[str]:
        """Return the names that a column of prompts may have, in its file or in a mean set's."""
        mappings: tuple[dict[str, str], ...] = self.entry.columns, {}
        return [
            name for side in ("clean", "corrupt") for mapping in mappings for name in names_for(side, mapping)
        ]

    def spared_for_discovery(self, model: Model, usual: int, seed: int) -> int:
        """Return a method's `usual` number of examples, or half of a built-in task that has too few to
        draw.
        """
        if isinstance(self.prompts, Table):
            return usual
        with at(f"task `{self.prompts}` on {model.label}"):
            return len(built_in.up_to(self.prompts, model.card.tokens, 2 * usual, seed)) // 2

    def encoder(self, model: Model, n_drawn: int, seed: int, warn: Warn) -> Encoder:
        table, mapping = self.prompts, self.entry.columns
        if isinstance(table, str):
            with at(f"task `{table}` on {model.label}"):
                table = built_in.draw(table, model.card.tokens, n_drawn, seed)
        roles, reads = ["clean", *["corrupt"] * self.has_pairs, *self.metric.needs], self.metric.reads
        if (
            self.metric.source
            and reads is Reads.ANSWER
            and all(has_role(table, role, mapping) for role in ANSWERS)
        ):
            roles += ANSWERS
        roles += [role for role in chat.ROLES if model.render and has_role(table, role, mapping)]
        for role in sorted(mapping.keys() - roles):
            if not role.startswith("pos_") and (role, self.metric.name) != ("correct", "contains"):
                warn(
                    f"`task.columns.{role}` is not used: neither the metric `{self.metric.name}` nor the "
                    "model reads it."
                )
        columns = find_columns(table, roles, mapping)
        if reads is Reads.ANSWER and "correct" not in roles and "year" not in roles:
            present = [name for name in names_for("correct", mapping) if name in table.columns]
            columns |= {UNSCORED_ANSWER: present[0]} if present else {}
        encoder = Encoder(
            table,
            columns,
            model.card.tokens,
            model.entry.bos,
            self.entry.literal_answers or reads is Reads.TOKENS,  # no answer takes a space from the text
            self.metric.whole,
            model.render,
            self.entry.align,
        )
        encoder.check_ids()
        return encoder


def built_in_task(text: str) -> str | None:
    name = text.casefold().replace("_", "-")
    return name if name in built_in.TASKS else None


def read_tasks(request: Request, entries: Sequence[TaskEntry], main: Task | None = None) -> list[Task]:
    """With `main`, each takes from that task the settings that it does not state."""
    return [_task(request, entry, main) for entry in entries]


def plan_tasks(read: Sequence[Task], models: Sequence[Model]) -> list[Task]:
    """Each gets the metric that its answers need, if it names none, and a label of its own."""
    tasks = [_fitted_to_answers(task, models) for task in read]
    counts = Counter(task.label for task in tasks)
    named: dict[str, Task] = {}
    for task in tasks:
        label = task.label
        if counts[label] > 1 and not (task.entry.name and task.entry.path):
            same = [other for other in tasks if other.label == label]
            by_metric = len({other.metric.name for other in same}) == len(same)
            label = f"{label} ({task.metric.name})" if by_metric else task.entry.path or label
        if label in named:
            raise InputError(f"two tasks are named {shown(label)}. Give each a `name` of its own.")
        named[label] = Task(label, task.entry, task.metric, task.prompts)
    return list(named.values())


def _fitted_to_answers(task: Task, models: Sequence[Model]) -> Task:
    """All the models of a grid get one metric, so that their scores can be compared."""
    if task.entry.metric or isinstance(task.prompts, str) or task.metric != ONE_TOKEN_METRIC:
        return task
    encoders = (task.encoder(model, n_drawn=0, seed=0, warn=lambda warning: None) for model in models)
    return replace(task, metric=WHOLE_METRIC) if any(x.has_long_answers() for x in encoders) else task


def related_tasks(request: Request, task: Task, models: Sequence[Model]) -> dict[str, list[Task]]:
    """Read the other tasks of each test that scores circuits on them. A built-in task brings its own."""
    related, drawn = {}, built_in.TASKS[task.prompts] if isinstance(task.prompts, str) else None
    for test in request.study.tests:
        if key := AUDIT[test].tasks_key:
            related[test] = getattr(request.study, key) or [
                TaskEntry(path=x) for x in getattr(drawn, key, ())
            ]
    read = read_tasks(request, [entry for entries in related.values() for entry in entries], task)
    planned = iter(plan_tasks(read, models))
    return {test: [next(planned) for _ in entries] for test, entries in related.items()}


def _task(request: Request, entry: TaskEntry, main: Task | None) -> Task:
    text = entry.path or entry.name
    if text is None:
        raise InputError(f"`task` needs a `path`, or a built-in `name`: {', '.join(built_in.TASKS)}.")
    prompts: Table | str
    metric, label = ONE_TOKEN_METRIC.name, Path(text).stem
    if text in request.tables:
        prompts = request.tables[text]
    elif name := built_in_task(text):
        if "encoding" in entry.model_fields_set:
            raise InputError(f"the built-in task `{name}` is not a file. Remove `encoding`.")
        prompts, metric, label = name, built_in.TASKS[name].metric, name
    elif not (Path(text).suffix or request.path(text).exists()):
        raise InputError(
            f"{shown(text)} is neither a file nor a built-in task. {choices(text, built_in.TASKS)}"
        )
    else:
        entry = _taking(entry, encoding=main.entry.encoding) if main else entry
        headers = (
            *names_for("clean", entry.columns),
            *(names_for("clean", main.entry.columns) if main else ()),
        )
        prompts = read_table(request.path(text), entry.encoding, headers)
    if isinstance(prompts, Table) and not prompts.rows:
        raise InputError(f"{prompts.source}: there are no prompts. Add a row for each.")
    entry = _inheriting(entry, prompts, main) if main else entry
    metric = entry.metric or _usual_metric(entry, prompts) or metric
    spec, settings = find_metric(metric, entry.lower_is_better, request.folder), entry.generate
    seed = request.study.seed if settings and settings.temperature else 0
    decoding = Decoding(settings.max_new_tokens, settings.temperature, seed) if settings else None
    spec = for_generation(spec, decoding, entry.pattern)
    if source := spec.source:
        store = Folder(request.store)
        renewed = renewals(store, source.digest) | ({request.renewal} if request.renewal else set())
        spec = replace(spec, source=source.with_history(first_reads(store, source.digest), renewed))
    return Task(entry.name if entry.name and entry.path else label, entry, spec, prompts)


def _usual_metric(entry: TaskEntry, prompts: Table | str) -> str | None:
    """Return the metric of a task that generates, or has no pairs and no two answers to compare."""
    has_answer = isinstance(prompts, str) or has_role(prompts, "correct", entry.columns)
    if entry.generate:
        return "contains" if has_answer or entry.pattern else "changed"
    if (
        isinstance(prompts, str)
        or has_pairs(prompts, entry.columns)
        or has_role(prompts, "incorrect", entry.columns)
    ):
        return None
    return "answer_logprob" if has_answer else "loss"


def _taking(entry: TaskEntry, **settings: object) -> TaskEntry:
    return entry.model_copy(
        update={key: x for key, x in settings.items() if key not in entry.model_fields_set}
    )


def _inheriting(entry: TaskEntry, prompts: Table | str, main: Task) -> TaskEntry:
    """Columns and the metric carry over where this task has what they read. A built-in one has its own."""
    entry = _taking(entry, literal_answers=main.entry.literal_answers, align=main.entry.align)
    if main.entry.generate:
        return _taking(
            entry,
            **main.entry.model_dump(include={"metric", "lower_is_better", "pattern"}),
            generate=main.entry.generate,
        )
    if isinstance(prompts, str):
        same_kind = (
            isinstance(main.prompts, str)
            and built_in.TASKS[main.prompts].metric == built_in.TASKS[prompts].metric
        )
        readable = same_kind or (
            "year" not in main.metric.needs and built_in.TASKS[prompts].metric == "logit_diff"
        )
    else:
        present = {
            role: name for role, name in main.entry.columns.items() if column_name(name) in prompts.columns
        }
        entry = entry.model_copy(update={"columns": present | entry.columns})
        readable = all(has_role(prompts, role, entry.columns) for role in main.metric.needs)
        if "year" in main.metric.needs and has_role(prompts, "incorrect", entry.columns):
            readable = "year" in prompts.columns or "label" in prompts.columns  # `correct` is then no year
    is_default = not main.entry.metric and main.metric in (ONE_TOKEN_METRIC, WHOLE_METRIC)
    if readable and not is_default and entry.metric in (None, main.metric.name):
        entry = _taking(entry, metric=main.metric.name, lower_is_better=main.entry.lower_is_better)
    return entry
