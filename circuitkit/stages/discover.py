"""Discovery outside a study's run: in this process, with the store as its cache."""

from circuitkit.circuits.graph import Graph
from circuitkit.devices import check_device
from circuitkit.planning.discovery import Discovery
from circuitkit.planning.plan import plan_search
from circuitkit.stages import missing
from circuitkit.stages.progress import progress_bar
from circuitkit.stages.work import found_circuits, is_stored, make_context
from circuitkit.store.folder import RepairingFolder
from circuitkit.study.request import Request
from circuitkit.study.schema import CircuitEntry


def discover_alone(
    request: Request,
    entry: CircuitEntry,
    device: str | None,
    quiet: bool = False,
    for_evaluation: bool = False,
) -> tuple[Graph, Discovery]:
    """`entry` selects one circuit at most."""
    check_device(device)
    found, folder = plan_search(request, entry, for_evaluation), RepairingFolder(request.store)
    folder.check_writable()
    context = make_context(folder, request.study, found.model, found.task, device)
    for job in missing.finding_jobs(context, found):
        if not is_stored(job):
            from circuitkit.stages.compute import compute, load_model

            load_model(found.model, device, quiet)
            folder.create()
            with progress_bar(f"{found.model.label}: {job.name}", job.size, quiet) as advance:
                compute(job, advance)
    [graph] = found_circuits(folder, found).values()
    return graph, found
