"""Runs a subject and has it judged, with the retries and controls that make a verdict sure."""
