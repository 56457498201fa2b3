"""Reading, checking and planning a study, down to the key of each result. Nothing here imports torch."""
