"""The flow that a schedule starts: read the study afresh, and evaluate what is new."""

from prefect import flow

from circuitkit.orchestration.launch import launch


@flow(name="scheduled-study", persist_result=False)
def scheduled_study(
    study: str, store: str, device: str | None = None, workers: int | None = None, cluster: str | None = None
) -> None:
    run, _ = launch(study, store, device, workers, cluster, keep_going=True)
    if failures := run.plan.failures:
        raise RuntimeError(f"{len(failures)} failed; see the `failures` view. First: {failures[0]['cause']}")
