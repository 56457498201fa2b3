"""A background is kept, and no test, control or selection counts, removes or redraws it."""

import pickle
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circuitkit import Graph, InputError, Pipeline, Report, data
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.derived import random_edges
from circuitkit.circuits.shape import Shape
from circuitkit.steps.missing import RequestedResults
from circuitkit.steps.run import new_run
from tests.support.statistics import picked

SHAPE, MLPS, HEADS = Shape(3, 4), ["m0", "m1", "m2"], ["a0.h1", "a1.h2@end", "a2.h0"]


def kept(graph):
    circuit = graph.fit(SHAPE, 24)
    return set(circuit.placed_names if circuit.edges is None else circuit.edge_names())


def test_in_a_study(lab, telling):
    lab.write("c.json", {"nodes": HEADS, "background": ["M*"]})
    lab.write("same.json", {"nodes": HEADS + MLPS})
    lab.write("alone.json", {"nodes": MLPS})
    keys = {"interventions": ["patching", "mean"], "knockouts": True, "controls": {"random": 5}}
    lab.run(circuits="c.json", audit=["necessity", "completeness", "minimality", "baselines"], **keys)
    run = new_run(lab.plan())
    requested = RequestedResults(run, run.plan.models[0])
    list(requested.rounds())
    derived = [x for x in requested.wanted if x.key and "empty" not in (x.variant.role, x.variant.name)]
    assert len(derived) > 100 and all(set(MLPS) <= set(x.circuit.placed_names) for x in derived)
    assert {row["node"] for row in lab.sql("FROM knockouts")} == {"a0.h1", "a1.h2", "a2.h0", "complement"}
    assert lab.sql("SELECT n_nodes, n_background, background FROM circuits") == [
        {"n_nodes": 6, "n_background": 3, "background": ["m*"]}
    ]
    assert "3 heads at chosen positions, with all 3 MLPs kept" in Report(lab.store)._repr_html_()
    scores, controls, stored = (
        lab.sql("FROM scores"),
        lab.sql("FROM controls"),
        Graph.from_store(lab.store, "c"),
    )
    assert (stored.background, kept(stored)) == ({"m*"}, {*HEADS, *MLPS})
    assert lab.sql("SELECT background_score FROM history") == lab.sql("SELECT background_score FROM scores")

    assert lab.run(circuits=["same.json", "alone.json"], interventions=keys["interventions"])[0] == 0
    plain = lab.scores()
    for row, control in zip(scores, controls, strict=True):
        expected = (3, plain["same", row["intervention"]], plain["alone", row["intervention"]])
        assert picked(row, "n_background", "faithfulness", "background_score") == expected
        assert control["at_empty"] == (control["random_mean"] < row["background_score"] + 0.05)
    assert {picked(row, "n_background", "background_score") for row in lab.sql("FROM scores")} == {(0, None)}


def test_discovery_selects_outside_it(lab, telling):
    entries = [
        {"discover": "eap", "nodes": 4, "background": "m*", "name": "sized"},
        {"discover": "eap", "level": "node", "target": 0.9, "background": "m*", "name": "aimed"},
        {
            "discover": "eap",
            "edges": 9,
            "greedy": True,
            "background": ["input->m0", "m*->logits"],
            "name": "edges",
        },
    ]
    lab.run(circuits=[x | {"held_out": False} for x in entries], interventions="patching", curves=True)
    sized, aimed, edges = lab.sql("FROM scores")
    assert picked(sized, "n_nodes", "n_background") == (7, 3)
    assert aimed["faithfulness"] >= 0.9 and aimed["n_background"] == 3
    assert edges["n_background"] >= 2 and edges["n_edges_listed"] - edges["n_background"] == 9
    assert min(row["n_nodes"] for row in lab.sql("FROM curves WHERE circuit = 'sized-4'")) == 3
    pipe = Pipeline(lab.model, "prompts.csv")
    assert len(pipe.discover("eap", nodes=2, background=["m*"]).node_names) == 5
    assert pipe.evaluate("patching").scores["patching"]["n_background"] == 3


@pytest.mark.parametrize(
    ("circuit", "message"),
    [
        ({"nodes": [], "background": ["mlp*"]}, "matches nothing"),
        ({"nodes": [], "background": ["m9"]}, "has no `m9`"),
        ({"nodes": [], "background": ["m0->logits"]}, "its background has edges"),
        ({"edges": [], "background": ["m0@end"]}, "no positions"),
        ({"nodes": [], "background": ["m*@end"]}, "a glob takes no position"),
        ({"nodes": [], "background": [["m0"]]}, "entry 1 of `background`"),
    ],
)
def test_bad_backgrounds(lab, circuit, message):
    lab.write("c.json", circuit)
    outcome = lab.cli("check", lab.study(circuits="c.json"))
    assert outcome.status == 2 and "c.json" in outcome.err and message in outcome.err


def test_operators_and_files(tmp_path):
    ioi = Graph.from_file(data.files("circuits")["ioi"])
    less = ioi - Graph(nodes=["m3"])
    assert (len(ioi.background), less.background) == (12, ioi.background - {"m3"})
    assert "m3" not in less.node_names
    globbed = Graph(nodes=HEADS, background=["m*"], shape=SHAPE, d_model=24)
    assert kept(globbed - Graph(nodes=["m1", "a0.h1"])) == {"m0", "m2", "a1.h2@end", "a2.h0"}
    assert (globbed & Graph(nodes=["m1", "a0.h1"])).background == {"m1"}
    with pytest.raises(InputError, match="spell out the background"):
        Graph(nodes=HEADS, background=["m*"]) - Graph(nodes=["m1"])
    assert "is not drawn: m*" in Graph(nodes=HEADS, background=["m*"])._repr_svg_()
    edges = Graph(edges=["m0->a1.h1<v>", "a1.h1->logits"], background=["input->m0"], shape=SHAPE, d_model=24)
    assert pickle.loads(pickle.dumps(edges)) == edges
    for format in ("circuitkit", "eap-ig"):
        edges.to_json(tmp_path / "c.json", format)
        again = Graph.from_file(tmp_path / "c.json")
        assert (again.background, kept(again)) == ({"input->m0"}, {"input->m0", *edges.edges})


@settings(max_examples=50)
@given(
    st.integers(0, 10**6), st.sampled_from([[], ["m0"], ["input->m0", "m*->logits"], ["a0.*", "m1->a2.*"]])
)
def test_an_edge_claims_references(seed, background):
    rng = random.Random(seed)
    graph = Graph(edges=random_edges(SHAPE, rng.randrange(5, 40), rng).edge_names(), background=background)
    claim = claim_of(graph.fit(SHAPE, 24), graph.background)
    floor = set(claim.floor.edge_list())
    apart = claim.drawn(rng, apart=True)
    assert len(claim.parts) <= len(apart) <= len(claim.parts) + 6
    assert not set(apart) & {*claim.parts, *floor}
    assert set(apart) | floor <= set(claim.keeping(apart).edge_list())
    assert floor <= set(claim.model_without(claim.parts).edge_list())
    assert not set(claim.parts) & set(claim.model_without(claim.parts).edge_list())
    assert all(floor <= set(claim.without_nodes([node]).edge_list()) for node in claim.places)


def test_a_walk_steps_to_each_reader_alike():
    claim, rng = claim_of(Graph(edges=[]).fit(SHAPE, 24)), random.Random(0)
    firsts = Counter(claim.new_path(rng)[0] for _ in range(4000))
    assert len(firsts) == len(SHAPE.all_readers) == 40
    assert min(firsts.values()) > 60 and max(firsts.values()) < 140
