"""Tell known faults from new ones; shrink and name the new, and write their repros."""
