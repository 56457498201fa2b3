"""The report's figures, which matplotlib draws."""
