"""What a study says of a table's columns: values reached by a path or read by a parser, and types."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from panelrun.errors import InputError, suggest
from panelrun.study.file_schema import FileSource
from panelrun.study.parsers.declared import declared_parser
from panelrun.study.parsers.result import Unparseable
from panelrun.study.parsers.schema import ParseSpec
from panelrun.study.readers.records import cell_text, json_value
from panelrun.study.sql_values import ALWAYS_TEXT, Declared
from panelrun.study.table import Table, column_name

_STEP = re.compile(r"""\.([^.\[\]]+)|\[(-?[0-9]{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")
_DECLARED_AS = {"VARCHAR": "text", "BIGINT": "number", "DOUBLE": "number"}


def root_column(table: Table, path: str) -> str | None:
    """The column that a path starts in. The longest name wins, since a name may itself hold a dot."""
    found = _root_end(table, path)
    return None if found is None else column_name(path[:found])


def _root_end(table: Table, path: str) -> int | None:
    ends = [len(path), *(mark.start() for mark in reversed([*re.finditer(r"[.\[]", path)]))]
    return next((end for end in ends if column_name(path[:end]) in table.columns), None)


def cells_at(table: Table, path: str) -> Sequence[str]:
    """A column, or the values at a path such as `choices[0].text`, empty where a row has none."""
    return table.columns.get(column_name(path)) or [value or "" for value in values_at(table, path)]


def values_at(table: Table, path: str) -> list[str | None]:
    if (end := _root_end(table, path)) is None or end == len(path):
        return [cell or None for cell in table.column(path)]
    if _STEP.sub("", path[end:]):
        raise InputError(f'{path!r} is not a path; write it as in choices[0].text or scores["a.b"]')
    steps = [step[step.lastindex or 0] for step in _STEP.finditer(path, end)]
    values: list[str | None] = []
    cells = table.column(path[:end])
    for row, cell in enumerate(cells):
        try:
            value = json_value(cell) if cell.strip() else None
        except (ValueError, RecursionError):
            raise InputError(f"{table.place(row)}: {path[:end]!r} is not JSON, so {path!r} leads nowhere") from None
        for step in steps:
            value = _inside(value, step)
        values.append(value if value is None or isinstance(value, str) else cell_text(value))
    if all(value is None for value in values):
        raise InputError(f"no row of {table.name} has a value at {path!r}; the first holds {cells[0][:200]}")
    return values


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, tuple):
        return dict(value).get(step)
    if isinstance(value, list) and re.fullmatch("-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return None


def extracted(table: Table, source: FileSource) -> Table:
    """With the columns of `extract`. One that is parsed has its parser's type, whichever rows the file holds."""
    added, types = {}, {}
    for written, extraction in source.extract.items():
        if (name := column_name(written)) in table.columns or name in added:
            raise InputError(f"`extract`: {table.name} already has a column {name!r}; give the new one another name")
        added[name] = cells_at(table, extraction.from_)
        if extraction.parse:
            added[name], sql = _parsed(table, added[name], name, extraction.parse)
            if sql in _DECLARED_AS and name not in ALWAYS_TEXT:
                types[name] = _DECLARED_AS[sql]
    return replace(table, columns=table.columns | added, declared=Declared(types))


def _parsed(table: Table, cells: Sequence[str], name: str, spec: ParseSpec) -> tuple[list[str], str]:
    parser = declared_parser(spec, None)
    fields = parser.field_types or {}
    field = next((each for each in fields if each.lower() == name or len(fields) == 1), None)
    if field is None:
        raise InputError(f"`extract`: the parser of {name!r} must give one field, or a field named {name!r}")
    values = []
    for row, cell in enumerate(cells):
        result = parser.parse(cell, {}) if cell.strip() else {}
        if isinstance(result, Unparseable):
            raise InputError(
                f"{table.place(row)}: `extract` cannot read {name!r} from the text that ends {cell[-60:]!r} "
                f"({result.detail or result.reason}); change its `parse`, or mend the row"
            )
        value = result.get(field)
        if isinstance(value, float):
            value = repr(value).removesuffix(".0").replace(".", table.decimal or ".")
        values.append(value if isinstance(value, str) else cell_text(value))
    return values, fields[field]


def declare(table: Table, source: FileSource) -> Table:
    """With the study's `types` and `missing`."""
    columns = table.columns

    def column(header: str, option: str) -> str:
        if (name := column_name(header)) not in columns:
            raise InputError(f"`{option}`: {table.name} has no column {header!r}; {suggest(name, columns)}")
        if name in ALWAYS_TEXT and (option == "missing" or source.types[header] != "text"):
            raise InputError(f"`{option}`: {header!r} is always text as written; remove it here, or rename the column")
        return name

    missing = source.missing
    if isinstance(missing, list):
        missing = {name: missing for name in columns if name not in ALWAYS_TEXT}
    declared = Declared(
        {**table.declared.types, **{column(header, "types"): kind for header, kind in source.types.items()}},
        {column(header, "missing"): frozenset(map(str.strip, cells)) for header, cells in (missing or {}).items()},
        source.force_numbers,
        source.any_digits,
    )
    return replace(table, declared=declared)
