"""The report's sentences, which the terminal, the page and the tables share."""
