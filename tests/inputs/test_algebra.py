"""`|`, `&` and `-` on graphs, against Python's own sets of what each circuit keeps."""

import operator
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as some

from circuitkit import Graph, InputError
from circuitkit.circuits.edits import edited
from circuitkit.circuits.shape import Shape, members
from tests.support.circuits import all_edges

SHAPE = Shape(2, 2)
NODES, PLACES = SHAPE.names(nodes=True), ("end", "s1", "s1+1", "0", "anywhere else")
suffixes = some.sampled_from(["", "", "@end", "@END", "@S1", "@s1", "@s1+1", "@0", "@!end", "@!S1!0"])
placed = some.lists(some.builds(operator.add, some.sampled_from(NODES), suffixes), max_size=6)
whole = some.lists(some.sampled_from(NODES))
shapes = some.sampled_from([None, SHAPE])
of_nodes = some.builds(Graph, nodes=placed, shape=shapes) | some.builds(Graph, removed=placed, shape=shapes)
of_whole_nodes = some.builds(Graph, nodes=whole, shape=shapes) | some.builds(
    Graph, removed=whole, shape=some.just(SHAPE)
)
of_edges = some.builds(
    Graph, edges=some.lists(some.sampled_from(all_edges(SHAPE)), max_size=30), shape=shapes
)
operators = some.sampled_from([operator.or_, operator.and_, operator.sub])


def kept(graph):
    """Each (node, position) that the engine would keep."""
    circuit, found = graph.fit(SHAPE, 8), set()
    for node in members(circuit.nodes):
        where = circuit.places.get(node)
        found |= {
            (node, at) for at in PLACES if not where or (at in map(str, where.positions)) != where.inverted
        }
    return found


def edges(graph):
    return set(graph.edges if graph.edges is not None else graph.fit(SHAPE, 8).edge_names())


@given(of_nodes, of_nodes, operators)
def test_node_circuits_are_sets_of_nodes_at_positions(a, b, how):
    assert kept(how(a, b)) == how(kept(a), kept(b))
    assert how is operator.sub or how(a, b) == how(b, a)


@given(of_nodes, of_nodes, of_nodes)
def test_the_laws_hold_through_results_and_files(tmp_path_factory, a, b, c):
    assert kept(a & (b | c)) == kept((a & b) | (a & c))
    assert kept(a - (b | c)) == kept((a - b) & (a - c))
    (a - b).to_json(path := tmp_path_factory.getbasetemp() / "graph.json")
    assert Graph.from_json(path) == a - b


@given(of_edges, of_edges, operators)
def test_edge_circuits_are_sets_of_edges(a, b, how):
    assert edges(how(a, b)) == how(edges(a), edges(b))


@given(of_whole_nodes, of_edges)
def test_a_node_circuit_is_the_edges_among_its_nodes(nodes, listed):
    assert edges(nodes & listed) == edges(listed & nodes) == edges(nodes) & edges(listed)
    assert edges(nodes - listed) == edges(nodes) - edges(listed)
    assert edges(nodes | listed) == edges(listed | nodes) >= edges(nodes) | edges(listed)
    assert (nodes | listed).node_names == nodes.node_names | listed.node_names
    assert (listed - nodes).node_names.isdisjoint(nodes.node_names)
    assert edges(listed - nodes) == {
        e for e in listed.edges if Graph(edges=[e]).node_names.isdisjoint(nodes.node_names)
    }


@pytest.mark.parametrize(
    "everything", [Graph(nodes=NODES), Graph(removed=[]), Graph(removed=[], shape=SHAPE)]
)
def test_the_whole_model_with_one_edge_is_the_whole_model(everything):
    assert edges(everything | Graph(edges=["m0->m1"])) == set(all_edges(SHAPE))


def test_parallel_layers_have_no_edge_from_a_head_to_its_mlp():
    both = Graph(nodes=["a0.h0", "m0"], shape=Shape(2, 2, parallel=True)) - Graph(edges=["input->logits"])
    assert "a0.h0->m0" not in both.edges


def test_huge_numbers_in_names_take_no_memory():
    tracemalloc.start()
    joined = Graph(edges=["input->m0", "m0->logits"]) | Graph(nodes=["a9999.h9999"])
    best = Graph(scores={"input->a9999.h9999<v>": 2, "a9999.h9999->logits": 1, "m1->logits": 3}).top_n(3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(joined.edges), len(best.edges), peak < 10**6) == (10, 2, True)
    with pytest.raises(InputError, match=r"no `a9999\.h9999`"):
        Graph(edges=["input->m0"], shape=SHAPE) | Graph(nodes=["a9999.h9999"])


@pytest.mark.parametrize(
    ("base", "remove", "add"),
    [
        (Graph(nodes=["m0"]), [], ["m0@end"]),
        (Graph(nodes=["m0@S1"]), [], ["m0@s1"]),
        (Graph(nodes=["m0"]), ["m0"], ["m0"]),
        (Graph(nodes=["m0"]), [], ["input"]),
        (Graph(nodes=["m0"]), [], ["m0->m1"]),
        (Graph(nodes=["m0@end"]), ["m0@S1"], []),
        (Graph(edges=["input->m0", "m0->logits"]), [], ["input->m1"]),
        (Graph(edges=["input->m0", "m0->logits"]), ["input->m0"], ["input->m0"]),
    ],
)
def test_an_edit_that_changes_nothing_is_refused(base, remove, add):
    with pytest.raises(InputError, match=r"changes nothing|already|is not in the circuit"):
        edited(base, SHAPE, 8, remove, add)


def test_a_node_is_removed_at_one_position(lab):
    lab.write("less.json", {"removed": ["a1.h2@end", "m0@S1"]})
    lab.write("two.json", {"nodes": ["a1.h2@end", "m0@S1"]})
    lab.write("all.json", {"removed": []})
    lab.run(
        circuits=["less.json", "two.json", "all.json", {"base": "all", "remove": ["a1.h2@end", "m0@s1"]}],
        knockouts=True,
        interventions="zero",
    )
    [complement] = lab.sql("FROM knockouts WHERE circuit = 'two' AND node = 'complement'")
    scores = lab.scores()
    assert scores["less", "zero"] == scores["all-edited", "zero"] == pytest.approx(complement["faithfulness"])
    assert {"a1.h2@!end", "m0@!s1"} < Graph.from_store(lab.store, "less").nodes


backgrounds = some.lists(some.sampled_from(["*", "a*", "m*", "a1.*", "m0"]), max_size=2)
with_globs = some.builds(Graph, nodes=placed, background=backgrounds) | some.builds(
    Graph, edges=some.lists(some.sampled_from(all_edges(SHAPE)), max_size=10), background=backgrounds
)


@given(with_globs, with_globs, operators)
def test_a_glob_gives_without_a_model_what_it_gives_with_one(first, second, operation):
    try:
        result = operation(first, second).fit(SHAPE, 24)
    except InputError:
        return
    expected = operation(replace(first, shape=SHAPE), second).fit(SHAPE, 24)
    assert result.key == expected.key


def test_the_neuron_circuit_of_the_docs():
    graph = Graph(["m3.n17", "m8.n1253@end"], background=["a*", "m0"])
    assert graph.node_names == {"m3.n17", "m8.n1253", "m0"}
    fewer = graph - Graph(["m3.n17"])
    assert (fewer.node_names, fewer.background) == ({"m8.n1253", "m0"}, {"a*", "m0"})
    other = Graph(["m3.n17", "m5.n1"], background=["a*"])
    assert ((graph - other).node_names, (graph & other).nodes) == ({"m8.n1253", "m0"}, {"m3.n17"})
    assert (graph | other).background == {"a*", "m0"}
    with pytest.raises(InputError, match="Give the graph a `model`"):
        graph - Graph(["a9.h9"])
