"""`status`: how far a run has come."""

from pathlib import Path

from panelrun.runs.progress import Progress
from panelrun.runs.run import Run


def status(run: str | Path) -> Progress:
    """Counts and spend, never estimates."""
    return Run.open(run).progress()
