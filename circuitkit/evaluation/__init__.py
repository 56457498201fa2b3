"""`evaluate_graph`, at the import path that other tools have for it."""
