"""Chooses which case runs next, and in which mode."""
