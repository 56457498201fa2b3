"""Bundles: a study with all that a reviewer needs to check it, and nothing about its author."""
