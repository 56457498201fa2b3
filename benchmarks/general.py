"""The general back end: what one more circuit costs, and how much the fast one saves at each job."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks import gpt2
from benchmarks.measure import Work, best_of, print_machine, print_table
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.circuit import Circuit, full
from circuitkit.circuits.positions import Position
from circuitkit.circuits.sites import Site
from circuitkit.engine.gated.circuits import GatedRunner
from circuitkit.engine.metric import reader
from circuitkit.engine.network import Network
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.bridging import load_bridged
from circuitkit.models.locate import locate
from circuitkit.prompts.example import Example


@torch.inference_mode()
def marginal_costs(
    model: Network, examples: Sequence[Example], circuits: dict[str, Circuit], unit: Work
) -> dict[str, float]:
    """Time each circuit on a batch whose corrupt run is in hand, in plain forwards."""
    patching, splitter = Replacer("patching"), Session(model, logit_diff).splitter(circuits.values())
    runners = {name: GatedRunner(splitter, [circuit]) for name, circuit in circuits.items()}
    batch = runners["full"].prepare(patching.lay_out(examples, model), patching)
    read = reader(model, logit_diff, examples)

    def score(name: str) -> torch.Tensor:
        return read(next(runners[name].last_streams(batch, 1)))

    times = best_of({"": unit} | {name: partial(score, name) for name in circuits})
    return {name: times[name] / times[""] for name in circuits}


def jobs(model: Network, examples: Sequence[Example], circuits: dict[str, Circuit]) -> dict[str, Work]:
    session, shape = Session(model, logit_diff), model.shape
    places = [Position("", index) for index in range(0, len(examples[0].clean) - 1, 4)]
    sites = [Site.of_stream(shape, layer, place) for place in places for layer in range(shape.n_layers)]
    return {
        "six circuits of edges, 16 pairs": partial(
            session.score, examples[:16], [circuits[x] for x in gpt2.TOP]
        ),
        f"a map of {len(sites)} cells, 8 pairs": partial(
            session.score, examples[:8], sites, Replacer("denoising")
        ),
        "eap, 16 pairs": partial(session.attributions, examples[:16], [1.0], Catalog(shape, "edge")),
    }


def main() -> None:
    print_machine()
    fast, examples, circuits = gpt2.load()
    general = load_bridged(locate(gpt2.MODEL, None, gpt2.FOLDER), "float32", torch.device("cpu"))
    chosen = {name: circuits[name] for name in (*gpt2.TOP, "ioi-heads")} | {"full": full(fast.shape)}
    with gpt2.unit(examples) as unit:
        costs = marginal_costs(general, examples, chosen, unit)
    print_table("Plain forwards for one more circuit, under patching", list(costs), [list(costs.values())])
    ours, theirs = (jobs(model, examples, circuits) for model in (fast, general))
    times = {name: best_of({"fast": ours[name], "general": theirs[name]}, rounds=2) for name in ours}
    rows = [[name, *own.values(), own["general"] / own["fast"]] for name, own in times.items()]
    print_table("Seconds", ["job", "fast", "general", "ratio"], rows)


if __name__ == "__main__":
    main()
