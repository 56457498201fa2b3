"""The table of nodes, against the graph's definition, and against what counts without it."""

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from circuitkit.circuits.names import edges_among
from circuitkit.circuits.shape import Shape, node_of
from tests.support.lab import ROOT

shapes = st.builds(Shape, st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans())


@pytest.mark.parametrize(
    ("shape", "n_edges"),
    [(Shape(12, 12), 32_491), (Shape(6, 8, parallel=True), 3_580), (Shape(30, 9), 123_211)],
)
def test_the_published_numbers_of_edges(shape, n_edges):
    assert shape.n_edges == n_edges


@given(shapes)
def test_names_alone_give_the_same_edges(shape):
    assert edges_among(shape.names(nodes=True), shape) == set(shape.names(nodes=False))
    assert [shape.edge(name) for name in shape.names(nodes=False)] == list(shape.all_edges())
    assert all(
        node_of(reader) == number for number, node in enumerate(shape.nodes) for reader in node.readers
    )


@given(shapes)
def test_sql_counts_as_many(shape):
    """A store's views must work in plain DuckDB, so they cannot ask the table."""
    database = duckdb.connect().execute((ROOT / "circuitkit/store/sql/0_shape.sql").read_text())
    sizes = [shape.n_layers, shape.n_heads, shape.parallel, shape.mlps]
    counts = database.execute("SELECT _n_nodes($1, $2, $4), _n_edges($1, $2, $3, $4)", sizes).fetchone()
    assert counts == (len(shape.names(nodes=True)), shape.n_edges)
