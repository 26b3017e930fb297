"""`export`: a run's table as a flat file."""

from pathlib import Path

from panelrun.analysis.tables.saved import export_table
from panelrun.runs.run import Run


def export(run: str | Path, to: str | Path, *, stage: str | None = None, trust: bool = False) -> int:
    """Write a stage's table, or any of the study's tables, as CSV, JSON Lines or Parquet. Returns its rows."""
    with Run.open(run, trust=trust).table_file(stage) as parquet:
        return export_table(parquet, Path(to))
