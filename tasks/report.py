"""The last step: a run's scores from DuckDB, as a Prefect artifact."""

import re

from prefect.artifacts import create_markdown_artifact

from circuitkit.report.report import Report
from circuitkit.tasks.policy import step


@step
def _report(study: str, store: str, run_id: str) -> None:
    key = "-".join(["circuitkit", *re.findall("[a-z0-9]+", study.lower())])
    create_markdown_artifact(
        Report(store, run_id=run_id).markdown(), key=key, description="The pillar report"
    )


report = _report.with_options(name="report", task_run_name="report")
