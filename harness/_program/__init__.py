"""A program as an immutable value, and pure functions over it: evaluate, emit, traits and smaller."""
