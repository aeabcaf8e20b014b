"""Step 4: pure functions from what the workers recorded to a verdict, and the retries that make it sure."""
