"""The two ways to run a model. Each gives the engine a `Network`."""
