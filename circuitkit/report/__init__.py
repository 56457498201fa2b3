"""Reports, drawn from the store alone."""
