"""Step 4: pure functions from what the workers recorded to a verdict."""
