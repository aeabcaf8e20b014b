"""Step 2: turn a case into program text, the documented result and a repro script."""
