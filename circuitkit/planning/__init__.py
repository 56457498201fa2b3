"""From a study to the results that it needs, with all input checked. Nothing here imports torch."""
