"""The last task of a study: its scores from DuckDB, as a Prefect artifact."""

import re

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from circuitkit.report.report import Report
from circuitkit.tasks.held import Held


@task(name="report", task_run_name="report", cache_policy=NO_CACHE, persist_result=False)
def publish_report(study: str, report: Held[Report]) -> None:
    key = "-".join(["circuitkit", *re.findall("[a-z0-9]+", study.lower())])
    create_markdown_artifact(report.value.markdown(), key=key, description="The pillar report")
