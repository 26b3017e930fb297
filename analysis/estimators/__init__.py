"""The estimators. Each takes columns and gives rows; `registry` lists them."""
