"""The estimators. Each takes columns and gives rows; `compute` is the way in."""
