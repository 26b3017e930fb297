"""A stored run: its study, readings, spend, history and results."""
