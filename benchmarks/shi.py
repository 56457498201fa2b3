"""The tests of Shi et al. 2024 on their own edge circuit for IOI, in their setting."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks import one_template
from benchmarks.command import run_study, working_folder
from benchmarks.measure import print_machine, print_table
from circuitkit import Graph, Store, data
from circuitkit.circuits.names import edges_among, ends_of, stage_of

MOVERS = ("name movers", "negative name movers")
# Besides every edge that touches an MLP: the sources, the readers, and which of a head's inputs.
LINKS = [
    (["input"], ["previous-token heads", "duplicate-token heads"], "qkv"),
    (["input"], ["S-inhibition heads"], "q"),
    (["input"], MOVERS, "kv"),
    (["previous-token heads"], ["induction heads"], "kv"),
    (["induction heads", "duplicate-token heads"], ["S-inhibition heads"], "kv"),
    (["S-inhibition heads"], MOVERS, "q"),
]
TESTS = ["equivalence", "independence", "minimality", "baselines", "necessity"]
_ROWS = """SELECT test, coalesce(detail, ''), outcome, score, p_value, statistic, reference, note FROM audit
WHERE detail IS NULL OR test <> 'minimality'"""


def edges() -> Iterator[str]:
    wang = Graph.from_file(data.files("circuits")["ioi"])
    groups = {**wang.groups, "input": ["input"]}
    for edge in edges_among(wang.node_names, None):
        if any(end in wang.background for end in ends_of(edge)):
            yield edge
    yield from (f"{node}->logits" for name in ("input", *MOVERS) for node in groups[name])
    for sources, readers, parts in LINKS:
        for first, second in product(sources, readers):
            for source, reader, part in product(groups[first], groups[second], parts):
                if stage_of(source) < stage_of(reader):
                    yield f"{source}->{reader}<{part}>"


def main() -> None:
    print_machine()
    with working_folder(__doc__) as folder:
        Graph(edges=list(edges())).to_json(folder / "shi.json")
        keys = one_template.study(
            folder, one_template.N_EXAMPLES, "logit_diff", circuits="shi.json", audit=TESTS
        )
        run_study(folder, "audit", keys)
        store = Store(Path(folder, "audit"))
        scores = store.sql("SELECT n_edges_listed, n_edges, y_clean, y_circuit, faithfulness FROM scores")
        print_table("The circuit", scores.columns, scores.fetchall())
        header = ["test", "detail", "outcome", "score", "p", "statistic", "reference", "note"]
        print_table("Its audit", header, store.sql(_ROWS).fetchall())


if __name__ == "__main__":
    main()
