"""Step 2: turn a case into program text and the documented result."""
