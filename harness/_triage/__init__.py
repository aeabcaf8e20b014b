"""Step 6: tell known faults from new ones; shrink and name the new, and write their repros."""
