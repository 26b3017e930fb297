"""`smoke`: a few real calls before a run."""
