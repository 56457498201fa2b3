"""The pipeline. The command, `Pipeline`, workers and schedules all run this, with their own `submit`."""

from circuitkit.flows.executor import Executor, Submit
from circuitkit.steps import (
    active,
    baselines,
    circuits,
    constants,
    directions,
    discover,
    masks,
    means,
    search,
    spellings,
    texts,
)
from circuitkit.steps.missing import RequestedResults, Round, screening_rounds
from circuitkit.steps.record import recorded
from circuitkit.steps.reuse import keep_inputs
from circuitkit.steps.run import Run
from circuitkit.study.discovery import in_waves
from circuitkit.study.maps import cost_of_maps


def evaluate(planned: Run, submit: Submit, quiet: bool = False) -> None:
    """Each step is given what the store lacks."""
    with recorded(planned) as (run, by_model):
        do = Executor(run.log, submit, quiet)
        for model in run.plan.models:
            do("spellings", spellings.jobs(run, model))  # the answers with and without a leading space
            spellings.check(run, model)
            do("discovery", discover.scoring_jobs(run, model))  # each edge's score on each example
            do("graphs", discover.averaging_jobs(run, model))
            do("directions", directions.jobs(run, model))
            for wave in in_waves(run.plan.discoveries_on(model)):  # one, unless a circuit needs another
                do("masks", masks.jobs(run, wave))  # gates that are learned
                do("sizes", discover.sizing_jobs(run, wave))
                do("search", search.jobs(run, wave))  # circuits that are found by trying edges
            do("active features", active.jobs(run, model))  # that random rivals are drawn from
            for missing in screening_rounds(run, model):  # on ever more examples, if the study screens
                supply(run, missing, do)
            by_model.append(requested := RequestedResults(run, model))
            for missing in requested.rounds():  # one, and more for an audit
                supply(run, missing, do)
            do("attention", requested.observing)  # what each head, neuron and feature does
    submit.report(run.log.record)  # DuckDB gives F, and the report


def supply(run: Run, missing: Round, do: Executor) -> None:
    do.say(cost_of_maps([result for lacking in missing.lacking for result in lacking.results]))
    do("own texts", texts.own_jobs(run, missing.settings))  # what the model says, if the task generates
    do("baselines", baselines.jobs(run, missing))  # the model on the clean and corrupt prompts
    do("without BOS", baselines.jobs_without_bos(run, missing))  # if it seems not to do the task
    do("means", means.jobs(run, missing))  # the mean activations
    do("constants", constants.jobs(run, missing))  # or what `optimal` trains for each circuit
    do("texts", circuits.text_jobs(run, missing))  # and what it says under each circuit
    do("circuits", circuits.jobs(run, missing))  # each result, to per-example Parquet
    for lacking in missing.lacking:
        keep_inputs(run.folder, lacking.setting)  # so that a look at more examples finds these values
