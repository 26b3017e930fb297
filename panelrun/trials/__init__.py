"""The trial model, with no I/O: which calls a study makes, and what each reply means for the rest."""
