"""The steps that need the model."""

from typing import Any

from circuitkit.steps.ablate import Ablate
from circuitkit.steps.baselines import Baselines
from circuitkit.steps.constants import TrainConstants
from circuitkit.steps.job import Job
from circuitkit.steps.means import ComputeMeans
from circuitkit.steps.texts import Generate
from circuitkit.tasks.policy import perform, step


@step
def discover(job: Job) -> Any:
    """Score every edge or node, and select circuits."""
    return perform(job)


@step
def baselines(job: Baselines) -> Any:
    """Cache the model's value on each clean and corrupt prompt."""
    return perform(job)


@step
def means(job: ComputeMeans | TrainConstants) -> Any:
    """Cache the mean activations, or the constants that are trained from them."""
    return perform(job)


@step
def ablate(job: Ablate) -> Any:
    """Score circuits under one intervention, and write each example's value to Parquet."""
    return perform(job)


@step
def generate(job: Generate) -> Any:
    """Generate texts under one intervention, and write them to Parquet."""
    return perform(job)


@step
def heads(job: Job) -> Any:
    """Cache where the circuits' heads attend, what their nodes write, what their units do, and routing."""
    return perform(job)
