"""`table`: a run's tables and estimates, for pandas and Polars."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from panelrun.analysis.tables.database import Database
from panelrun.analysis.tables.files import store_python_table
from panelrun.analysis.tables.saved import open_saved
from panelrun.errors import InputError, suggest
from panelrun.registration.results import analyse_registered
from panelrun.runs.run import Run

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped, unused-ignore]
    import polars

ESTIMATES = "estimates."


@dataclass(frozen=True)
class Table:
    name: str
    parquet: bytes = field(repr=False)

    def to_pandas(self) -> "pandas.DataFrame":
        """Whole numbers and booleans with missing values get pandas's nullable types."""
        with _scratch_file() as file:
            file.write_bytes(self.parquet)
            with open_saved(file, threads=2) as connection:  # pandas itself would need pyarrow
                return connection.sql("FROM saved").df()

    def to_polars(self) -> "polars.DataFrame":
        try:
            import polars
        except ModuleNotFoundError:
            raise InputError("to_polars needs Polars: pip install polars") from None
        return polars.read_parquet(self.parquet)


def table(run: str | Path, name: str, *, trust: bool = False) -> Table:
    """A stage, one of the study's tables, or an estimate's rows. Where a table has an estimate's name, the estimate
    is `estimates.NAME`."""
    opened = Run.open(run, trust=trust)
    spec = opened.study_as_data.spec
    if name in spec.stages or name in spec.tables:
        with opened.table_file(name) as file:
            return Table(name, file.read_bytes())
    if (estimate := name if name in spec.estimates else name.removeprefix(ESTIMATES)) in spec.estimates:
        return Table(name, _estimate_rows(opened, estimate))
    names = [*spec.stages, *spec.tables, *spec.estimates]
    raise InputError(f"no stage, table or estimate {name!r}; {suggest(name, names)}")


def _estimate_rows(run: Run, name: str) -> bytes:
    if name not in (results := run.results()).estimates:
        raise InputError(f"{run.location}: its results are not written; `panelrun analyze` writes them")
    if results.format == 1:  # `analyze` has not corrected them yet
        with tempfile.TemporaryDirectory(prefix="panelrun-") as scratch:
            results.estimates = analyse_registered(run.primary, None, Path(scratch))[1].findings.estimates
    mark = {"simulated": True} if results.simulated else {}
    rows = [row | mark for row in results.estimates[name].rows]
    with closing(Database()) as database, _scratch_file() as file:
        store_python_table(database, "estimate", lambda _: rows, (), lambda _: [])
        database.save("FROM estimate", file, None)
        return file.read_bytes()


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="panelrun-") as folder:
        yield Path(folder) / "table.parquet"
