"""The engine, and the pytest items that feed it."""
