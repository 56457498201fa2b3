-- The size of a model's whole graph, as `circuits/shape.py` has it. They are for runs that did not record it.

CREATE MACRO _n_nodes(n_layers, n_heads, mlps) AS n_layers * (n_heads + mlps::INTEGER);

-- Each layer's readers see the input and the earlier layers; an MLP its own layer's heads too; the logits all.
CREATE MACRO _n_edges(n_layers, n_heads, parallel, mlps) AS
    (3 * n_heads + mlps::INTEGER) * n_layers * (2 + _n_nodes(n_layers - 1, n_heads, mlps)) // 2
    + n_layers * n_heads * (mlps AND NOT parallel)::INTEGER
    + _n_nodes(n_layers, n_heads, mlps) + 1;
