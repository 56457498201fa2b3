"""The order of a run's steps, in `study`, and what they are submitted to: Prefect, Dask, a schedule."""
