"""The last step: a run's scores from DuckDB, as a Prefect artifact, and an event for each breach."""

import re
from itertools import groupby
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event

from circuitkit.report.report import Report
from circuitkit.tasks.policy import step

EVENT, ALERTS_AN_EVENT = "circuitkit.expectation.breached", 20


@step
def _report(study: str, store: str, run_id: str, alerts: list[dict[str, Any]]) -> None:
    key = "-".join(["circuitkit", *re.findall("[a-z0-9]+", study.lower())])
    create_markdown_artifact(
        Report(store, run_id=run_id).markdown(), key=key, description="The pillar report"
    )
    for expectation, found in groupby(alerts, lambda alert: alert["expectation"]):
        breaches = list(found)
        payload = {"study": study, "run_id": run_id, "expectation": expectation, "count": len(breaches)}
        resource = {"prefect.resource.id": f"circuitkit.study.{study}", "prefect.resource.name": study}
        emit_event(EVENT, resource, payload=payload | {"alerts": breaches[:ALERTS_AN_EVENT]})


report = _report.with_options(name="report", task_run_name="report")
