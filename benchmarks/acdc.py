"""ACDC with `kl` at three thresholds, in the setting of its authors' stored runs for IOI."""

from benchmarks import one_template
from benchmarks.command import circuitkit, run_study, working_folder, write_study
from benchmarks.measure import print_machine, print_table
from benchmarks.one_template import N_EXAMPLES
from circuitkit import Graph, Store

THRESHOLDS, FOUND_ON = (0.1, 0.0398, 0.01), 32
_SCORES = "SELECT y_circuit, faithfulness FROM scores ORDER BY metric"


def main() -> None:
    print_machine()
    rows: list[list[object]] = []
    with working_folder(__doc__) as folder:
        keys = one_template.study(folder, FOUND_ON + N_EXAMPLES, "kl") | {"split": {"shuffle": False}}
        tasks = [keys["task"], keys["task"] | {"metric": "logit_diff"}]
        for threshold in THRESHOLDS:
            out = folder / f"{threshold}.json"
            flags = ("--method", "acdc", "--threshold", threshold, "--n-examples", FOUND_ON, "--out", out)
            cost = circuitkit("discover", write_study(folder, "acdc", keys), *flags)
            run_study(folder, "held-out", keys | {"task": tasks, "circuits": out.name})
            (kl, _), (logit_diff, faithfulness) = Store(folder / "held-out").sql(_SCORES).fetchall()
            found = Graph.from_file(out)
            edges = found.edges or ()
            n_head_inputs = len({edge.partition("->")[2] for edge in edges if edge.endswith(">")})
            sizes = [len(edges), len(edges) + n_head_inputs]
            rows.append(
                [threshold, *sizes, kl, logit_diff, faithfulness, len(found.scores), cost.seconds / 60]
            )
            print(*rows[-1], flush=True)
    header = [
        "threshold",
        "edges",
        "by their count",
        "test KL",
        "logit difference",
        "its F",
        "trials",
        "minutes",
    ]
    print_table(f"Found on {FOUND_ON} prompts, and scored on {N_EXAMPLES} others", header, rows)


if __name__ == "__main__":
    main()
