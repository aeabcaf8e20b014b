"""Trains a user's model on the ranks, and measures it against one process. A repro script carries a copy."""
