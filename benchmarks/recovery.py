"""How much of a planted circuit each method recovers, when it may keep just as many edges."""

from statistics import fmean

import numpy

from benchmarks import planted
from benchmarks.measure import print_table
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import full
from circuitkit.discovery import METHODS, search
from circuitkit.discovery.method import Method, Part
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.interventions import PATCHING
from circuitkit.metrics.functions import logit_diff
from circuitkit.prompts.example import Example
from circuitkit.training import MaskObjective
from circuitkit.training.masks import new_mask

N_MODELS, N_EXAMPLES, MASK_STEPS = 10, 64, 200
GOALS = {"threshold": 0.05, "target": 0.95}


def found(method: Method, session: Session, examples: list[Example], size: int, seed: int) -> list[str]:
    names, catalog = session.model.shape.names(nodes=False), Catalog(session.model.shape, "edge")
    if method.schedule:
        return searched(method, session, examples)
    if method.score:
        options = {key: option.default for key, option in method.options.items()}
        scores = method.score(session, Part(examples, range(len(names)), catalog, options)).mean(0)
    else:
        mask = new_mask(
            session, examples, Replacer(PATCHING.name), MaskObjective(catalog, "kl", MASK_STEPS, seed), False
        )
        mask.warm_start()
        for _ in range(MASK_STEPS):
            mask.step()
        scores = mask.scores()
    return [names[number] for number in numpy.argsort(-abs(scores))[:size]]


def searched(method: Method, session: Session, examples: list[Example]) -> list[str]:
    """From the whole model. A search chooses its own size."""
    assert method.schedule and method.goal
    progress, (clean, corrupt) = (
        search.SearchState.starting(full(session.model.shape)),
        session.baselines(examples).mean(1),
    )
    for _ in search.rounds(
        progress,
        method.schedule,
        search.Goal(GOALS[method.goal], clean, corrupt, clean),
        lambda parent, circuits: session.score(examples, circuits, parent=parent).mean(1).tolist(),
    ):
        pass
    return progress.circuit.edge_names()


def main() -> None:
    rows = []
    for name, method in METHODS.items():
        row: list[object] = [name]
        for with_backup in (False, True):
            shares, extras = [], []
            for seed in range(N_MODELS):
                model, examples = (
                    planted.planted(seed, with_backup),
                    planted.prompts("main", N_EXAMPLES, seed),
                )
                edges = set(
                    found(method, Session(model.weights, logit_diff), examples, len(model.edges), seed)
                )
                shares.append(len(edges.intersection(model.edges)) / len(model.edges))
                extras.append(len(edges.difference(model.edges)))
            row += [f"{fmean(shares):.0%}", fmean(extras)]
        rows.append(row)
    header = ["method", "recovered", "other edges", "with a backup: recovered", "other edges"]
    print_table(f"Means over {N_MODELS} models", header, rows)


if __name__ == "__main__":
    main()
