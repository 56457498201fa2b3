"""Finding a model, describing it without its weights, and loading it for the engine."""
