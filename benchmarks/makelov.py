"""The table of Makelov et al. 2023 on GPT-2 small, from the templates and names in their repository."""

import argparse
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import print_machine, print_table
from circuitkit import Graph, Pipeline, Store

N_TO_FIND, N_TO_SCORE = 128, 400
_TABLE = """
SELECT circuit, swapped, y_circuit, y_circuit - change + change_low AS low,
    y_circuit - change + change_high AS high, interchange_accuracy
FROM (SELECT *, 'itself' AS swapped FROM scores UNION ALL BY NAME SELECT *, variant AS swapped FROM variants)
WHERE y_circuit IS NOT NULL ORDER BY circuit, swapped
"""


def pairs(data: Path, n: int, is_test: bool, both_ways: bool = True) -> list[dict[str, str]]:
    """Each pair swaps the first two names. Their test set has the other half of each list, and a third
    template.
    """
    lists = {name: json.loads((data / f"{name}.json").read_text()) for name in ("names", "objects", "places")}
    half = {name: x[len(x) // 2 :] if is_test else x[: len(x) // 2] for name, x in lists.items()}
    templates, prefix = (
        json.loads((data / f"{name}.json").read_text()) for name in ("templates", "prefixes")
    )
    rng, rows = random.Random(is_test), []
    for number in range(n):
        (a, b), template = (
            rng.sample(half["names"], 2),
            rng.choice(templates[2:] if is_test else templates[:2]),
        )
        words = {"name_C": b, "object": rng.choice(half["objects"]), "place": rng.choice(half["places"])}
        texts = [prefix[2] + template.format(name_A=x, name_B=y, **words) for x, y in ((a, b), (b, a))]
        clean, corrupt = texts[::-1] if both_ways and number % 2 else texts
        rows.append({"clean": clean, "corrupt": corrupt, "correct": f" {a}", "incorrect": f" {b}"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder `data` of amakelov/activation-patching-illusion")
    data = parser.parse_args().data
    print_machine()
    with TemporaryDirectory() as store:

        def found(method: str, site: str) -> Graph:
            rows = pairs(data, N_TO_FIND, is_test=False, both_ways=method == "das")
            pipe = Pipeline("gpt2", rows, output_dir=store, name="finding")
            return pipe.discover(method, site=site, position="end", n_examples=N_TO_FIND, held_out=False)

        beside = {"r8, DAS": found("das", "r8"), "m8, DAS": found("das", "m8")}
        pipe = Pipeline("gpt2", pairs(data, N_TO_SCORE, is_test=True), found("mean-difference", "r8"), store)
        pipe.evaluate("illusion", intervention="noising", beside=beside)
        for title, query in {
            "The model": "SELECT y_clean, n_examples FROM performance",
            "The logit difference, with the interval of its change": _TABLE,
            "The audit": "SELECT circuit, outcome, score, ci_low, ci_high FROM audit WHERE detail IS NULL",
        }.items():
            table = Store(store).sql(query)
            print_table(title, table.columns, table.fetchall())


if __name__ == "__main__":
    main()
