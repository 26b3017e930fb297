"""Which SQL type a column of text has, and its values in that type. Prompts never see these."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from panelrun.study.parsers.wording import fold

ALWAYS_TEXT = ("id", "item_id")
# Among numbers or truth values, as R, pandas and spreadsheets write them.
_MISSING = frozenset({"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!"})
# Among text each of these may mean no value, or be a label such as Namibia's code. Only the study can say which.
MAYBE_MISSING = (_MISSING - {""}) | {"<NA>", "NaT", "None", "N.A.", "n.a.", "#REF!", "#NAME?", "#NULL!", "\\N", "."}
_OUTLINE = re.compile(r"([0-9]+)[.,]([1-9][0-9]{0,3})")
_SIGN = "[-+−]?"
_WHOLE = "(?:0|[1-9][0-9]{0,17})"  # `007` is a code, and so is anything too long for BIGINT
_SPACES = " \u00a0\u202f'’"


def _number_form(point: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:{_WHOLE}|[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}}){{1,5}})"
    return re.compile(rf"{_SIGN}(?:{whole}(?:[{point}][0-9]+)?|[{point}][0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")


_FORMS = {".": _number_form(".", ","), ",": _number_form(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("−", "-", "," + _SPACES),
    ",": str.maketrans("−,", "-.", "." + _SPACES),
}


_SAY_THE_MARK = 'say which mark is the decimal one with `decimal: "."` or `decimal: ","` beside `file:`'


class CellError(Exception):
    """A cell cannot be read as a number. Whoever catches it knows the row."""

    def __init__(self, column: str, cell: str, problem: str) -> None:
        super().__init__(f"{cell[:80]!r} in column {column!r} {problem}")
        self.column, self.cell = column, cell


@dataclass(frozen=True)
class Declared:
    """What a study says of a file's columns."""

    types: Mapping[str, str] = field(default_factory=dict)
    missing: Mapping[str, frozenset[str]] = field(default_factory=dict)  # no entry where the study does not say
    force_numbers: bool = False
    any_digits: bool = True

    def written(self) -> list[Any]:
        """For a hash. Empty if nothing is declared, so that such a table keeps the hash that it always had."""
        missing = sorted((name, sorted(cells)) for name, cells in self.missing.items())
        written = [sorted(self.types.items()), missing, self.force_numbers, self.any_digits]
        return written if self != Declared() else []


class ColumnType(NamedTuple):
    sql: str
    decimal: str = "."
    missing: frozenset[str] = frozenset()  # beside the empty cell
    doubt: CellError | None = None  # why a column of numerals was left as text

    def values(self, cells: Iterable[str]) -> Iterator[Any]:
        if self.sql == "VARCHAR":
            missing = self.missing  # mostly empty, and then a long cell need not be hashed
            return (None if not cell or (missing and cell.strip() in missing) else cell for cell in cells)
        plain = _TO_PLAIN[self.decimal]
        readers: dict[str, Callable[[str], Any]] = {
            "BOOLEAN": lambda cell: cell.lower() == "true",
            "BIGINT": lambda cell: int(cell.translate(plain)),
            "DOUBLE": lambda cell: float(cell.translate(plain)),
        }
        read = readers[self.sql]
        absent = _MISSING | self.missing
        values = (
            None if cell in absent or fold(cell) in absent else read(fold(cell)) for cell in map(str.strip, cells)
        )
        # pandas saves the code -99 as -99.0
        codes = {float(code) for code in self.missing if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", code)}
        return (None if value in codes else value for value in values) if codes and self.sql != "BOOLEAN" else values


_TEXT = ColumnType("VARCHAR")


def column_types(
    columns: Mapping[str, Sequence[str]],
    decimal: str | None,
    declared: Declared,
    *,
    semicolons: bool,
    doubtful_as_text: bool,
    find_outlines: bool,
) -> dict[str, ColumnType]:
    """`1,234` is a decimal where other columns prove a decimal comma. It is never guessed to be thousands."""
    missing = {name: declared.missing.get(name, frozenset()) for name in columns}
    spelt = fold if declared.any_digits else str
    found = {
        name: _numerals(name, cells, spelt, declared.types.get(name), missing[name]) for name, cells in columns.items()
    }
    for name in columns.keys() - declared.types.keys() if find_outlines and not declared.force_numbers else ():
        if _is_outline(found[name]):
            found[name] = set()
            missing[name] |= _MISSING
    marks = {
        name: [mark for mark in decimal or ".," if all(map(_FORMS[mark].fullmatch, values))]
        for name, values in found.items()
    }
    proven = {possible[0] for possible in marks.values() if len(possible) == 1}
    # Spreadsheets write semicolons where the decimal mark is a comma, so there a point needs proof too.
    trusted = proven if len(proven) == 1 else set() if proven or semicolons else {"."}
    types = {}
    for name, values in found.items():
        is_number = declared.types.get(name) == "number"
        try:
            as_text = not values or (decimal and not marks[name] and not _are_truths(values) and not is_number)
            types[name] = _TEXT if as_text else _column_type(name, columns[name], values, marks[name], trusted)
        except CellError as doubt:
            if is_number or not doubtful_as_text:
                raise
            types[name] = _TEXT._replace(doubt=doubt)
        if is_number and not values:
            types[name] = ColumnType("DOUBLE")
    return {name: kind._replace(missing=missing[name]) for name, kind in types.items()}


def _numerals(
    name: str, cells: Sequence[str], spelt: Callable[[str], str], declared: str | None, missing: frozenset[str]
) -> set[str]:
    """The distinct numbers or truth values of a column, and none if it is text."""
    if declared != "number":
        return set() if declared or name in ALWAYS_TEXT else _distinct_values(cells, missing, spelt)
    values = set()
    for cell in dict.fromkeys(cells):
        if cell.strip() not in _MISSING and cell.strip() not in missing:
            values.add(numeral := re.sub("^0+(?=[0-9])", "", spelt(cell.strip())))  # `007` is no code here
            if not are_numbers([numeral]):
                raise CellError(name, cell, "is not a number, as `types` says; mend it, or list it in `missing`")
    return values


def _is_outline(values: set[str]) -> bool:
    """Sections that count 1, 2, 3 with few gaps, one of them past 1.9 to 1.10. Measurements also have 1.0 and 1.05."""
    sections: dict[str, set[int]] = {}
    for value in values:
        if not (parts := _OUTLINE.fullmatch(value)):
            return False
        sections.setdefault(parts[1], set()).add(int(parts[2]))
    passes_nine = any(section != "0" and entries.issuperset(range(1, 11)) for section, entries in sections.items())
    return passes_nine and len(values) >= 0.8 * sum(map(max, sections.values()))


def _distinct_values(
    cells: Iterable[str], missing: frozenset[str] = frozenset(), spelt: Callable[[str], str] = str
) -> set[str]:
    """Empty as soon as one cell shows that the column is text."""
    values = set(_MISSING | missing)
    for cell in map(str.strip, cells):
        if cell not in values and (cell := spelt(cell)) not in values:
            if not (_FORMS["."].fullmatch(cell) or _FORMS[","].fullmatch(cell) or cell.lower() in ("true", "false")):
                return set()
            values.add(cell)
    return values - _MISSING - missing


def are_numbers(cells: Iterable[str]) -> bool:
    return any(value[0] not in "tTfF" for value in _distinct_values(cells))


def is_text(cell: str) -> bool:
    return cell.strip() not in _MISSING and not _distinct_values([cell])


def _are_truths(values: set[str]) -> bool:
    return all(value[0] in "tTfF" for value in values)


def _column_type(name: str, cells: Sequence[str], values: set[str], marks: list[str], trusted: set[str]) -> ColumnType:
    def doubt(mark: str, what: str) -> CellError:
        return CellError(name, next(cell for cell in cells if mark in fold(cell)), f"{what}; {_SAY_THE_MARK}")

    if any(value[0] in "tTfF" for value in values):
        return ColumnType("BOOLEAN") if _are_truths(values) else _TEXT
    written = "".join(values)
    used = [mark for mark in ",." if mark in written]
    if not marks:
        raise doubt(used[0], "does not use the same decimal mark as the other numbers")
    if len(marks) == 2 and (untrusted := [mark for mark in used if mark not in trusted]):
        raise doubt(untrusted[0], "may be a decimal or a number of thousands")
    mark = used[0] if used and len(marks) == 2 else marks[0]
    if "e" in written.lower():
        finite = all(math.isfinite(float(value.translate(_TO_PLAIN[mark]))) for value in values)
        return ColumnType("DOUBLE", mark) if finite else _TEXT
    return ColumnType("DOUBLE" if mark in written else "BIGINT", mark)
