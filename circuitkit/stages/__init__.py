"""The work of a run, as jobs that the flow and `Pipeline` both execute."""
