"""Linear mixed models with random intercepts."""
