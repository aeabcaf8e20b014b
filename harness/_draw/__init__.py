"""Step 1: draw cases with Hypothesis. Each is rendered as it is drawn, since that is what offers its options."""
