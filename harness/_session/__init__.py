"""Drives the seven steps as pytest items."""
