"""Prompts: from a user's file to token ids. Nothing here imports torch."""
