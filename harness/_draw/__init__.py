"""Step 1: load the case files and draw cases from them with Hypothesis."""
