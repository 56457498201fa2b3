"""F for `Pipeline.score`, by the views' own SQL. Setting the views up would take longer than a circuit."""

from typing import NamedTuple

from circuitkit.errors import InputError
from circuitkit.statistics import arrays
from circuitkit.steps.run import Run
from circuitkit.store import results


class Score(NamedTuple):
    """F, and its 95% interval."""

    faithfulness: float
    ci_low: float
    ci_high: float

    def __float__(self) -> float:
        return self.faithfulness


def scores_of(run: Run) -> dict[str, Score]:
    """Return each circuit's score, for a finished run of one setting and one intervention."""
    wanted = [result for result in run.log.scored if result.variant.role == "circuit"]
    keys = [result.key for result in wanted]
    rows = [example.row for block in wanted[0].setting.blocks(wanted[0].intervention) for example in block]
    grid = results.read_grid(run.folder, keys, rows, results.stored_results(run.folder).files_with(keys))
    scores = arrays.scores(grid[..., 0], grid[..., 1], grid[..., 2], wanted[0].setting.first_copies(rows))
    if any(score["status"] == "error" for score in scores):  # the run itself has found them finite
        raise InputError(f"results were removed from {run.folder.location} as they were read. Score again.")
    return {
        result.candidate.name: Score(score["faithfulness"], score["ci_low"], score["ci_high"])
        for result, score in zip(wanted, scores, strict=True)
    }
