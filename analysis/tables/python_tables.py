"""A table that a study's Python function makes from other tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from panelrun.analysis.tables.database import Database, private
from panelrun.analysis.tables.values import UNKNOWN, common_type, sql_type

Rows = list[dict[str, Any]]


class _Tables(Mapping[str, Rows]):
    """What the function is given: each table's rows by its name, fetched when asked for."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Rows]) -> None:
        self._names = list(names)
        self._fetch = fetch
        self._fetched: dict[str, Rows] = {}

    def __getitem__(self, name: str) -> Rows:
        if name not in self._fetched:
            self._fetched[name] = self._fetch(name)
        return self._fetched[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def store_python_table(
    database: Database, name: str, function: Callable[..., Any], names: Iterable[str], fetch: Callable[[str], Rows]
) -> None:
    made = function(_Tables(names, fetch))
    rows = list(made) if isinstance(made, Iterable) else [made]
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("it must return or yield one dict for each row")
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if not all(isinstance(column, str) and column for column in columns):
        raise TypeError("the keys of each row must be column names")
    types = {column: common_type(sql_type(row.get(column)) for row in rows) for column in columns}
    database.store_rows(name, types or {private("empty"): UNKNOWN}, ([row.get(c) for c in columns] for row in rows))
