"""Step 6: tell known faults from new ones, and shrink and name the new."""
