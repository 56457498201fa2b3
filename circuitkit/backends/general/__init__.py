"""The general back end: the model's own modules, hooked through TransformerLens's bridge."""
