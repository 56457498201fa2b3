"""What the tasks share: when to try again, and how cached work shows. The store is the cache, not Prefect."""

import errno
from typing import Any

from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from circuitkit.steps.job import Job

RETRY_SECONDS = [1.0, 5.0, 20.0]
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EFBIG, errno.EDQUOT)


def _may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    """A fault of the disk, the bucket or the hub may pass. Bad input, or a fault in a metric, does not."""
    error = state.result(raise_on_failure=False)
    return isinstance(error, OSError) and error.errno not in _LASTING


step = task(
    retries=len(RETRY_SECONDS),
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=_may_pass,
    cache_policy=NO_CACHE,
    persist_result=False,
    task_run_name="{job.title}",
)


def perform(job: Job) -> Any:
    return job.perform() if job.size else Completed(name="Cached", message="The store has this already.")
