"""Pure functions from what was expected and what the workers recorded to a verdict."""
