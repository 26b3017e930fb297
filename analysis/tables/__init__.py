"""A study's tables in DuckDB: its stages, files, SQL and Python."""
