"""Circuits as other tools and papers write them."""

import json
import math
import random
from fractions import Fraction

import pytest
import torch

from circuitkit import Graph, InputError
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.shape import Shape
from tests.support.circuits import all_edges, random_graph
from tests.support.twin import prune

SHAPE, WIDTH = Shape(2, 11), 16
CFG = {"n_layers": 2, "n_heads": 11, "d_model": WIDTH, "parallel_attn_mlp": False}
NODES = ["a0.h1", "m0", "a1.h10"]
EDGES = ["input->m0", "m0->a1.h4<q>", "a1.h4->logits"]
SCORES = {edge: (-1) ** n * n / 100 for n, edge in enumerate(all_edges(SHAPE))}


def read(tmp_path, name, content):
    path = tmp_path / name
    if name.endswith(".pt"):
        torch.save(content, path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Graph.from_file(path)


def eap_ig_json(**nodes):
    return {
        "cfg": CFG,
        "nodes": {name: {"in_graph": True} for name in SHAPE.node_names} | nodes,
        "edges": {edge: {"score": score, "in_graph": edge in EDGES} for edge, score in SCORES.items()},
    }


def eap_ig_tensors(**extra):
    sources, readers = list(SHAPE.node_names[:-1]), sorted(map(SHAPE.reader_name, SHAPE.all_readers))
    names = [[f"{source}->{reader}" for reader in readers] for source in sources]
    return {
        "cfg": CFG,
        "src_nodes": sources,
        "dst_nodes": readers,
        "edges_scores": torch.tensor([[SCORES.get(n, 0) for n in row] for row in names], dtype=torch.float64),
        "edges_in_graph": torch.tensor([[name in EDGES for name in row] for row in names]),
        "nodes_in_graph": torch.ones(len(sources), dtype=torch.bool),
        **extra,
    }


def test_edge_counts():
    shapes = (Shape(12, 12), Shape(6, 8, parallel=True), Shape(30, 9))
    assert [shape.n_edges for shape in shapes] == [32_491, 3_580, 123_211]


OTHERS = [f"A{layer}.{head}" for layer in (0, 1) for head in range(11) if f"a{layer}.h{head}" not in NODES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ours.json", {"nodes": NODES}),
        ("case.json", '\ufeff{"Nodes": ["A0.H1", "M0", "a1.h10", "input", "logits"]}'),
        ("numbers.json", '{"nodes": [0.1, "MLP 0", 1.10]}'),
        ("pairs.json", [[0, 1], "m0", [1, 10]]),
        ("paper.txt", "# mine\r\nL0H1, (1, 10)\r\n\r\nMLP 0  # the first\r\n"),
        ("lines.txt", "0.1\nm0\n1.10"),
        ("pruned-away.pt", [*OTHERS, "MLP 1"]),
    ],
)
def test_node_circuits(tmp_path, name, content):
    assert read(tmp_path, name, content).fit(SHAPE, WIDTH).placed_names == NODES


@pytest.mark.parametrize(
    ("name", "content", "scores"),
    [
        ("ours.json", {"edges": EDGES}, {}),
        ("auto.json", {"edges": ["Resid Start->MLP 0", "MLP 0->A1.4.Q", "A1.4->Resid End"]}, {}),
        ("auto.txt", "Resid Start->MLP 0\nMLP 0 -> A1.4.Q\nA1.4->Resid End", {}),
        ("eap-ig.json", eap_ig_json(), SCORES),
        ("2024.json", eap_ig_json() | {"cfg": {"n_layers": 2, "n_heads": 11}, "nodes": {"m0": True}}, SCORES),
        (
            "pruning.json",
            [["tok_embeds", "m0"], ["pos_embeds", "m0"], ["m0", "a1.h4.q"], ["a1.h4", "resid_post"]],
            {},
        ),
        ("eap-ig.pt", eap_ig_tensors(), SCORES),
    ],
)
def test_edge_circuits(tmp_path, name, content, scores):
    graph = read(tmp_path, name, content)
    assert (set(graph.edges), dict(graph.scores)) == (set(EDGES), scores)


def test_a_node_level_top_n_of_eap_ig(tmp_path):
    """Whole rows of its matrix are set, and a node that it did not score is always kept."""
    sources = SHAPE.node_names[:-1]
    kept = torch.tensor([name in ("input", *NODES) for name in sources])
    scores = torch.tensor([math.nan if name in ("input", "m0") else n / 10 for n, name in enumerate(sources)])
    content = eap_ig_tensors(nodes_in_graph=kept, nodes_scores=scores)
    content |= {
        "edges_scores": 0 * content["edges_scores"],
        "edges_in_graph": kept[:, None].expand_as(content["edges_scores"]),
    }
    graph = read(tmp_path, "x.pt", content)
    assert set(graph.fit(SHAPE, WIDTH).edge_names()) == set(Graph(nodes=NODES).fit(SHAPE, WIDTH).edge_names())
    assert graph.top_n(1).nodes == {"m1", "m0"}
    for format in ("circuitkit", "eap-ig"):
        graph.to_json(tmp_path / "out.json", format)
        assert Graph.from_json(tmp_path / "out.json").top_n(0).nodes == {"m0"}


def test_an_infinite_score_ranks_first(tmp_path):
    scores = {"MLP 0->Resid End": math.inf, "Resid Start->MLP 0": math.inf, "Resid Start->Resid End": 9.0}
    assert read(tmp_path, "acdc.json", {"scores": scores}).top_n(2).edges == {"input->m0", "m0->logits"}


def test_graphs_combine():
    a, b = Graph(nodes=["m0", "a1.h1@end", "a1.h2"]), Graph(nodes=["m0", "a1.h1", "m1"])
    assert (a | b).nodes == {"m0", "m1", "a1.h1", "a1.h2"}
    assert (a & b).nodes == {"m0", "a1.h1@end"}
    assert (a - b).nodes == {"a1.h2"}
    edges, more = Graph(edges=EDGES), Graph(edges=["input->m0", "m0->logits"])
    assert edges.node_names == {"m0", "a1.h4"}
    assert [(edges | more).edges, (edges & more).edges] == [{*EDGES, "m0->logits"}, {"input->m0"}]
    assert (edges - more).edges == set(EDGES[1:])
    assert (edges - Graph(nodes=["a1.h4"])).edges == (edges & Graph(nodes=["m0"])).edges == {"input->m0"}
    joined = {"input->m1", "m0->m1", "m1->logits", "input->logits"}
    assert (more | Graph(nodes=["m1"])).edges == {*more.edges, *joined}
    assert (b - a).nodes == {"m1", "a1.h1@!end"}
    assert (Graph(nodes=["m0"]) - more).edges == {"input->logits"}
    with pytest.raises(InputError, match="has a position"):
        a - edges


def test_node_scores_mark_no_circuit_until_one_is_selected(tmp_path):
    scores = {"A0.1": 0.4, "MLP 0": -0.9, "A1.2": 0.1}
    graph = read(tmp_path, "x_scores.json", {"algo": "eap", "level": "node", "node_scores": scores})
    assert (graph.top_n(2).nodes, graph.top_n(1, absolute=False).nodes) == ({"m0", "a0.h1"}, {"a0.h1"})
    with pytest.raises(InputError, match="marks no circuit"):
        graph.fit(SHAPE, WIDTH)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", eap_ig_json(m0={"in_graph": True, "neurons": [1, 0]}), "neuron masks"),
        ("x.pt", eap_ig_tensors(neurons_in_graph=torch.ones(25, WIDTH)), "neurons_in_graph"),
        ("x.pt", [Fraction(1, 2)], "objects that would run code"),
        ("x.json", {"nodes": NODES, "edges": EDGES}, "either"),
        ("x.json", {"node": NODES}, "Did you mean 'nodes'"),
        ("x.json", {"edges": ["m0@end->logits"]}, "an edge's position comes last"),
        ("x.txt", "m0\nhead nine", "line 2: 'head' is not a node"),
        ("x.txt", "# nothing", "names no node"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("shape", "width"), [(Shape(3, 11), WIDTH), (SHAPE, 32), (Shape(2, 11, True), WIDTH)]
)
def test_a_graph_for_another_model_is_refused(tmp_path, shape, width):
    with pytest.raises(InputError, match="made for another model"):
        read(tmp_path, "x.json", eap_ig_json()).fit(shape, width)


@pytest.mark.parametrize("format", ["circuitkit", "eap-ig"])
def test_exports_read_back(tmp_path, format):
    graph = read(tmp_path, "x.pt", eap_ig_tensors())
    graph.to_json(tmp_path / "out.json", format)
    assert Graph.from_json(tmp_path / "out.json") == graph


def test_the_export_command(lab):
    export = ("export", "circuits/edges.json", "--out", "out.json", "--format", "eap-ig")
    assert "--model" in lab.cli(*export).err
    assert lab.cli(*export, "--model", lab.model).status == 0
    edges = json.loads((lab.folder / "out.json").read_text())["edges"]
    assert (len(edges), sum(edge["in_graph"] for edge in edges.values())) == (Shape(3, 4).n_edges, 5)


def test_selections_are_new_pruned_graphs():
    scores = {"input->m0": 5, "m0->m1": -9, "m1->logits": 3, "input->logits": 4, "m0->logits": 1}
    graph = Graph(scores=scores)
    assert graph.top_n(3).edges == graph.threshold(4).edges == {"input->logits"}
    assert graph.top_n(4).edges == graph.greedy(4).edges == set(scores) - {"m0->logits"}
    assert graph.top_n(2).edges == set()
    assert graph.greedy(2).edges == {"input->logits"}
    assert graph.top_n(4, absolute=False).edges == {"input->m0", "m0->logits", "input->logits"}
    assert graph == Graph(scores=scores)


@pytest.mark.parametrize("seed", range(20))
def test_pruning_and_random_controls(seed):
    rng, shape = random.Random(seed), Shape(3, 3, parallel=seed % 2 == 1)
    graph = random_graph(shape, "edges", rng, share=rng.choice([0.08, 0.2, 0.9]))
    circuit = graph.fit(shape, WIDTH)
    assert set(circuit.edge_names()) == prune(graph.edges)
    control = claim_of(circuit).control(rng)
    assert len(prune(control.edge_names())) == circuit.n_edges

    def kinds(circuit):
        return sorted((name[0], name.partition("@")[2]) for name in circuit.placed_names)

    placed = random_graph(shape, "positions", rng).fit(shape, WIDTH)
    assert kinds(claim_of(placed).control(rng)) == kinds(placed)
