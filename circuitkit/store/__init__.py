"""The folder of results, and the SQL views over it."""
