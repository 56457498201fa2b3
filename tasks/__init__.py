"""One Prefect task for each step of a run. Each takes a job, which is plain data."""
