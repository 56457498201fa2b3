"""One file for each discovery method."""
