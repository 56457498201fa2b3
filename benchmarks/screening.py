"""A study of 1,000 circuits of mixed quality on 512 examples, screened and in full."""

import json
import random
from pathlib import Path

from benchmarks.command import run_study, working_folder
from benchmarks.measure import print_machine, print_table
from circuitkit import Pipeline, Store

MODEL, TASK, N_CIRCUITS, N_EXAMPLES = "EleutherAI/pythia-70m", "greater-than", 1000, 512
THRESHOLD, N_BEST = 0.8, 20


def write_circuits(folder: Path) -> None:
    """Each has the best 10 to 1,000 edges by EAP-IG, with up to half of those dropped at random."""
    found = Pipeline(MODEL, TASK, output_dir=folder / "finding", seed=1, quiet=True).discover(edges=1000)
    rng, ranked = random.Random(0), found.ranked()
    (folder / "circuits").mkdir()
    for number in range(N_CIRCUITS):
        size = round(10 * 100 ** rng.random())
        edges = rng.sample(ranked[:size], round(size * rng.uniform(0.5, 1)))
        (folder / f"circuits/{number}.json").write_text(json.dumps({"edges": edges}))


def main() -> None:
    print_machine()
    study = {"model": MODEL, "task": TASK, "n_examples": N_EXAMPLES, "circuits": "circuits"}
    screens: dict[str, dict[str, object]] = {
        "above": {"screen": {"above": THRESHOLD}},
        "best": {"screen": {"best": N_BEST}},
        "full": {},
    }
    with working_folder(__doc__) as folder:
        write_circuits(folder)
        seconds = {
            name: run_study(folder, name, study | {"interventions": "patching"} | keys).seconds
            for name, keys in screens.items()
        }
        full = dict(Store(folder / "full").sql("SELECT circuit, faithfulness FROM scores").fetchall())
        best, rows = sorted(full, key=lambda name: abs(1 - full[name]))[:N_BEST], []
        for name in screens:
            store = Store(folder / name)
            outcomes = dict(store.sql("SELECT circuit, screened FROM scores").fetchall())
            wrong = {x: ["below" if full[x] > THRESHOLD else "above", *["out"] * (x in best)] for x in full}
            n_wrong = sum(outcomes[circuit] in wrong[circuit] for circuit in full)
            [(n_values,)] = store.sql("SELECT values_computed FROM runs").fetchall()
            rows.append([name, n_values, seconds[name], [*outcomes.values()].count("undecided"), n_wrong])
        quartiles = ", ".join(f"{sorted(full.values())[n * N_CIRCUITS // 4]:.2f}" for n in (1, 2, 3))
        print_table(f"F has the quartiles {quartiles}", ["", "values", "seconds", "undecided", "wrong"], rows)


if __name__ == "__main__":
    main()
