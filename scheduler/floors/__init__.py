"""Watching floors while a run collects."""
