"""`probe`: which candidate models still answer."""
