"""Prefect flows, which only order the tasks."""
