"""Reading a table that an analysis has saved as Parquet."""

from pathlib import Path

import duckdb

from panelrun.analysis.tables.sql import literal
from panelrun.errors import DamagedRunError


def open_saved(parquet: Path, *, threads: int) -> duckdb.DuckDBPyConnection:
    """A connection in which the table is the view `saved`."""
    # DuckDB would take `*` or `[` in a folder's name for a pattern.
    pattern = "".join(f"[{letter}]" if letter in "*?[" else letter for letter in str(parquet.resolve()))
    connection = duckdb.connect(
        config={"threads": threads, "enable_external_file_cache": False, "autoinstall_known_extensions": False}
    )
    connection.execute("SET enable_progress_bar = false")
    try:
        connection.execute(f"CREATE VIEW saved AS FROM read_parquet({literal(pattern)}, hive_partitioning = false)")
    except duckdb.Error as error:
        connection.close()
        raise DamagedRunError(f"cannot read {parquet}; `panelrun analyze` writes it again") from error
    return connection
