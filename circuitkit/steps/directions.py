"""The job that finds a direction."""

from collections.abc import Iterator
from dataclasses import dataclass

from circuitkit.circuits.export import as_data
from circuitkit.circuits.graph import Graph
from circuitkit.errors import at
from circuitkit.steps.job import Done, Job
from circuitkit.steps.run import Run
from circuitkit.store.folder import Folder
from circuitkit.study.models import Model
from circuitkit.training import DirectionSearch


@dataclass(frozen=True)
class FindDirection(Job):
    step = "discover"
    search: DirectionSearch

    def do(self, folder: Folder) -> Done:
        from circuitkit.training.das import learn_directions
        from circuitkit.training.mean_difference import mean_difference

        session, search = self.session(), self.search
        with at(self.context.task):
            if search.site and search.n_steps:
                site, rows = search.site, learn_directions(session, search, search.site)
            else:
                site, rows = mean_difference(session, search, self.context.metric.lower_is_better)
            model = session.model
            graph = Graph(search.names_at(site), shape=model.shape, d_model=model.d_model, directions=rows)
        folder.write_json("graphs", self.key, as_data(graph))
        return Done(session.device_name)


def jobs(run: Run, model: Model) -> Iterator[FindDirection]:
    for discovery in {one.key: one for one in run.plan.discoveries_on(model) if one.direction}.values():
        assert discovery.direction
        size = 0 if run.has("graphs", discovery.key) else discovery.direction.n_steps or 1
        context = run.context(model, discovery.task)
        yield FindDirection(context, discovery.entry.method.name, discovery.key, size, discovery.direction)
