"""F against the number of neurons on `subject-verb`, beside random neurons of the same layers."""

from benchmarks.command import run_study, working_folder
from benchmarks.measure import print_table
from benchmarks.methods import MODELS
from circuitkit import Store

SIZES = [0, 25, 100, 400, 1600]
_SCORES = """
SELECT model, regexp_replace(circuit, '-neurons-.*', '') AS method, intervention,
    list(format('{:.2f} ({:.2f})', s.faithfulness, random_mean) ORDER BY n_nodes)
FROM scores s JOIN controls USING (model, circuit, intervention)
GROUP BY ALL ORDER BY model DESC, method
"""


def main() -> None:
    study = {
        "model": sorted(set(MODELS.values())),
        "task": "subject-verb",
        "circuits": [
            {"discover": method, "level": "neuron", "nodes": SIZES} for method in ("eap", "relp", "eap-ig")
        ],
        "interventions": "patching",
        "controls": {"random": 3},
        "n_examples": 128,
    }
    with working_folder(__doc__) as folder:
        run_study(folder, "neurons", study)
        rows = ([*row[:-1], *row[-1]] for row in Store(folder / "neurons").sql(_SCORES).fetchall())
        print_table("F (random neurons)", ["model", "method", "intervention", *SIZES], rows)


if __name__ == "__main__":
    main()
