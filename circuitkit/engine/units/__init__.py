"""Neurons and features. A site's value is its units times their directions, a bias, and an error."""
