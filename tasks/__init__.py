"""Prefect tasks: thin wrappers round the jobs in `circuitkit.stages`."""
