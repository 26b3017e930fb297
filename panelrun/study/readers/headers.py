"""Finds the header of a grid, and refuses a header that is data, or data that is a header."""

import re
from collections import Counter
from collections.abc import Sequence

from panelrun.study import limits
from panelrun.study.readers.packed import Packer
from panelrun.study.sql_values import MAYBE_MISSING
from panelrun.study.table import ID, column_name

NumberedRow = tuple[int, list[str]]  # numbered as a spreadsheet shows it
NAME_THE_HEADER = "name the header's row with `header_row:` beside `file:`"
_KINDS = re.compile(
    r"(?s)(?P<number>[-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]*\.?[0-9]+))|(?P<letter>[A-Z])"
    r"|(?P<date>(?:[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}|[0-9]{1,2}/[0-9]{1,2}/[0-9]{4}).*)"
    r"""|(?P<truth>(?i:true|false))|(?P<json>[\[{]["'].*[\]}])|(?P<question>[^ ]*+ .*+(?<=.\?))"""
)
_SENTENCE = re.compile(r"(?s)(?:\S++\s++){4}.+|(?:\S++\s++){2}.+[.?!]|.{6,}[。？！]")
_FEW_LABELS = 10


def width(cells: Sequence[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell.strip())


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(sample: list[NumberedRow], key: str | None, packer: Packer) -> int:
    candidates = sample[: limits.ROWS_ABOVE_HEADER + 1]
    for at, (_, cells) in enumerate(candidates):
        if key and key in map(column_name, cells):
            # A sheet that was sorted along with its header has data right above it.
            number, above = sample[at - 1]
            if at and number + 1 == sample[at][0] and _filled(above) >= _filled(cells) > 1 and above[0][:1] != "#":
                raise packer.fail(
                    number, f"this row is above the header but may be data; move it below, or {NAME_THE_HEADER}"
                )
            return at
    widths = Counter(width(cells) for _, cells in sample if _filled(cells) > 1)
    if not widths:
        return 0
    usual = max(widths, key=lambda each: (widths[each], each))
    at = next((at for at, (_, cells) in enumerate(candidates) if _filled(cells) > 1 and width(cells) >= usual), 0)
    if at == 0:
        return 0
    # What is passed over must be plainly no part of the table: titles, comments, or notes set off by an empty row.
    number, header = sample[at]
    is_set_off = number > sample[at - 1][0] + 1
    are_titles = all(_filled(cells) == 1 or cells[0].startswith("#") for _, cells in sample[:at])
    is_numeric = any(re.fullmatch(r"[-+]?[0-9.,]+", cell.strip()) for cell in header)
    if is_numeric or not (is_set_off or are_titles):
        raise packer.fail(
            number,
            f"this row has more cells than row {sample[0][0]}, so either might be the header; "
            f"put quotes around a cell that holds the delimiter, or {NAME_THE_HEADER}",
        )
    return at


def column_names(header: Sequence[str], number: int, packer: Packer) -> list[str]:
    names = [column_name(cell) for cell in header]
    for name, count in Counter([names[0] or "unnamed", *names[1:]]).items():
        if name and count > 1:
            raise packer.fail(number, f"{count} columns are named {name!r} (letter case aside); rename one")
    return names


def refuse_data_as_header(header: NumberedRow, below: list[NumberedRow], key: str | None, packer: Packer) -> None:
    """A name that is one of its column's few labels, or of the one kind that all its values have, is a value too."""
    number, cells = header[0], [cell.strip() for cell in header[1]]
    if {key, ID, "item_id"} & set(map(column_name, cells)):
        return
    below = [row for row in below if row[1] != header[1]]  # a repeated header has its own message
    for index, cell in enumerate(cells):
        values = _values(below, index)
        is_label = cell in values and 1 < len(values) <= _FEW_LABELS
        is_alike = _kind(cell) and set(map(_kind, values)) == {_kind(cell)}
        if _kind(cell) == "question" and index:  # as in a survey, where someone may answer with a question
            is_alike = is_alike and len(values) > 1
        elif not index and values:
            is_alike = is_alike or all(map(_SENTENCE.fullmatch, [cell, *values]))
        if (is_label or is_alike) and not _is_in_series(cell, cells):
            raise packer.fail(
                number,
                f"{cell[:40]!r} is like the values below it, so this row may be data and not a header; name the "
                f"columns with `columns: [a, b, …]` or, if it is the header, write `header_row: {number}`",
            )


def refuse_header_as_data(names: Sequence[str], rows: list[NumberedRow], packer: Packer, *, has_header: bool) -> None:
    """The first rows of data may not repeat the columns' names, be unlike all others, or be a survey tool's own."""
    for at in (1, 0):
        if at >= len(rows):
            continue
        number, cells = rows[at]
        # Under a tick box, the column's name is an ordinary value, and so it comes again.
        echoes = sum(
            cell.strip() not in _values(rows[at + 1 :], index)
            for index, (name, cell) in enumerate(zip(names, cells, strict=False))
            if len(name) > 1 and not _kind(name) and _letters(name) == _letters(cell) != ""
        )
        is_qualtrics = any(cell.startswith('{"ImportId":') for cell in cells)
        is_surveymonkey = not cells[0] and not {"Response", "Open-Ended Response"}.isdisjoint(cells)
        fix = f"write `data_row: {number + 1}` beside `file:` to start below it"
        if is_qualtrics or (at == 0 and (is_surveymonkey or echoes >= min(2, len(names)))):
            raise packer.fail(number, f"this row is a header, not data; {fix}")
    if len(odd := _odd_cells(cells, rows[1:], has_header)) > has_header:
        raise packer.fail(
            number,
            f"{odd[0][:40]!r} is unlike the values below it, so this row may be a header; {fix}, "
            "or `check_header: false` if it is data",
        )


def _odd_cells(cells: list[str], below: list[NumberedRow], has_header: bool) -> list[str]:
    """Words above numbers, dates or letters, a question above labels, or a name above sentences."""
    odd = []
    for index, cell in enumerate(map(str.strip, cells if len(below) > 2 else ())):
        if not (values := _values(below, index)) or not cell or cell in MAYBE_MISSING:
            continue
        kinds, kind = set(map(_kind, values)), _kind(cell)
        if kind in ("number", "date", "json") or (kind and kinds == {kind}):
            return []  # a sign of data
        is_over_values = len(kinds) == 1 and not kinds & {None, "question"}
        is_over_labels = kind == "question" and len(values) < len(below) and not any(map(_SENTENCE.fullmatch, values))
        is_over_prose = not has_header and cell.isidentifier() and cell.isascii()
        if is_over_values or is_over_labels or (is_over_prose and all(map(_SENTENCE.fullmatch, values))):
            odd.append(cell)
    return [] if not has_header and any(map(_SENTENCE.fullmatch, cells)) else odd


def _values(rows: list[NumberedRow], index: int) -> set[str]:
    return {cells[index].strip() for _, cells in rows if index < len(cells)} - {""}


def _kind(cell: str) -> str | None:
    return found.lastgroup if (found := _KINDS.fullmatch(cell)) else None


def _is_in_series(cell: str, header: list[str]) -> bool:
    """Years, doses, days or coders that head the columns of a wide table, in rising order."""
    kind = _kind(cell)
    alike = [each for each in header if _kind(each) == kind]
    if kind not in ("number", "letter", "date") or len(alike) < 2:
        return False
    if kind != "number":
        return alike == sorted(set(alike)) or (kind == "date" and "/" in cell[:3])  # those do not sort as text
    if _kind(header[0]) == "number":  # with no column of row labels, only pandas' own 0, 1, 2
        return header == list(map(str, range(len(header))))
    numbers = [float(each.replace(",", "")) for each in alike]
    return numbers == sorted(set(numbers))


def _letters(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))
