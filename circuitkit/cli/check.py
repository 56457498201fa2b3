"""`circuitkit check`: how a study is read and what is cached. It loads no weights and writes nothing."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import astuple

from rich.table import Table

from circuitkit.prompts.tokens import Tokens
from circuitkit.report.terminal import console, new_table, plain, say
from circuitkit.report.words.numbers import counted
from circuitkit.steps.costs import ASSUMED, Workload, work_by_role
from circuitkit.steps.graphs import is_done
from circuitkit.steps.missing import RequestedResults, is_whole, memory_needed
from circuitkit.steps.run import Run, new_run
from circuitkit.study.maps import cost_of_maps
from circuitkit.study.planning import make_plan
from circuitkit.study.request import open_study
from circuitkit.study.setting import Setting
from circuitkit.study.wanted import Candidate

N_EXAMPLES, N_ANSWERS, N_CIRCUITS = 3, 6, 50
COSTS_NOTE = f"""Running one circuit on one prompt costs 0.1 to 1 forward passes of the model.
A circuit that is yet to be discovered counts at the size asked for, or else as
{ASSUMED["edges"]} edges or {ASSUMED["nodes"]} nodes. Discovery itself is not counted."""


def check(arguments: Namespace) -> None:
    plan = make_plan(open_study(arguments.study, arguments.store))
    run, screen = new_run(plan, repair=False), console()
    for setting in plan.settings:
        model, task, revision = setting.model, setting.task, setting.model.located.revision[:12]
        say(screen, f'{model.label} on the task "{task.label}"', "bold")
        say(
            screen,
            f"The model has {model.card.shape}, is at revision {revision}, and runs on the {model.backend} "
            "back "
            f"end. The task has {len(setting.examples):,} examples, and its metric is {task.metric.name}. "
            "These "
            "are the first, with a bar between tokens and each answer's token id in brackets:",
        )
        screen.print()
        screen.print(_examples(setting), "")
    for model in plan.models:
        cached, requested = defaultdict(list), RequestedResults(run, model)
        for missing in requested.rounds():
            if any(group.results for group in missing.lacking):
                break
        for result in requested.wanted:
            if result.key and result.variant.role != "empty":
                cached[result.candidate].append(is_whole(result, run.stored))
        if cached:
            screen.print(plain(f"Circuits on {model.label}"), style="bold")
            screen.print(_circuits(cached), "")
        if lists := [candidate.name for candidate in cached if candidate.graph.mlps_assumed][:N_CIRCUITS]:
            names = ", ".join(dict.fromkeys(lists))
            screen.print(plain(f"These list only heads, so every MLP is kept as background: {names}."))
        if len(cached) > N_CIRCUITS:
            screen.print(f"... and {len(cached) - N_CIRCUITS:,} more.")
        if not all(is_done(run, discovery) for discovery in plan.discoveries_on(model)):
            screen.print("Discovery has yet to run, so the circuits that it finds are not listed.")
        if run.study.analyses or run.study.tests or run.study.maps or run.study.paths:
            screen.print(_costs(run, requested), "")
            screen.print(COSTS_NOTE)
        if cost := cost_of_maps([x for x in requested.wanted if x.key and not is_whole(x, run.stored)]):
            say(screen, cost)
        if placement := model.loading.placement(run.device):
            say(screen, f"{model.label} computes on {placement.main}, and its weights rest with {placement}.")
        screen.print(f"A run needs about {memory_needed(run, model)}.")
        flags = [flag for some in cached.values() for flag in some]
        screen.print(
            plain(f"{sum(flags):,} of {len(flags):,} scores are cached in {run.folder.location}."), ""
        )
    screen.print(f"The study is valid, with {counted(len(plan.warnings), 'warning')}.")


def _examples(setting: Setting) -> Table:
    tokens, table = setting.model.card.tokens, new_table("example", "", "tokens")
    for example in setting.examples[:N_EXAMPLES]:
        parts = {
            "clean": _split(tokens, example.clean),
            "corrupt": _split(tokens, example.corrupt) * setting.task.has_pairs,
            "correct": _answers(tokens, example.correct),
            "incorrect": _answers(tokens, example.incorrect),
            "positions": ", ".join(
                f"{name} = {index} {_split(tokens, example.clean[example.start + index :][:1])}"
                for name, index in example.positions.items()
            ),
        }
        for name, text in parts.items():
            if text:
                table.add_row(str(example.row) * (name == "clean"), name, plain(text))
    return table


def _costs(run: Run, requested: RequestedResults) -> Table:
    def span(fewest: int, most: int) -> str:
        return f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"

    by_role = work_by_role(run, requested)
    total = Workload(*map(sum, zip(*map(astuple, by_role.values()), strict=True)))
    table = new_table("for", "scores cached", "scores to compute", "runs of one circuit on one prompt")
    for role, work in [*by_role.items(), ("all", total)]:
        results, runs = span(work.fewest, work.most), span(work.fewest_runs, work.most_runs)
        table.add_row(role, f"{work.n_cached:,}", results, runs)
    return table


def _split(tokens: Tokens, ids: tuple[int, ...]) -> str:
    return f"|{'|'.join(map(tokens.text, ids))}|"


def _answers(tokens: Tokens, ids: tuple[int, ...]) -> str:
    texts = [f"{tokens.text(token)!r} ({token})" for token in ids[:N_ANSWERS]]
    return ", ".join(texts) + (f" and {len(ids) - N_ANSWERS} more" if len(ids) > N_ANSWERS else "")


def _circuits(cached: dict[Candidate, list[bool]]) -> Table:
    table = new_table("circuit", "task", "kind", "as listed", "without dead ends", "scores cached")
    for candidate, flags in list(cached.items())[:N_CIRCUITS]:
        circuit = candidate.circuit
        sizes = (
            f"{n:,} nodes, {e:,} edges" for n, e in (candidate.listed, (circuit.n_nodes, circuit.n_edges))
        )
        names = (candidate.name or "(maps)", candidate.setting.task.label, circuit.kind)
        table.add_row(*map(plain, names), *sizes, f"{sum(flags)} of {len(flags)}")
    return table
