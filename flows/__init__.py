"""Prefect flows, which only order the tasks, and what they run on: a server, workers, a schedule."""
