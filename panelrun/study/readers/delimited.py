"""CSV and TSV, and what they share with worksheets: finding the header and checking every row against it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from panelrun.errors import InputError
from panelrun.study import limits
from panelrun.study.base import FileSource
from panelrun.study.readers.packed import BLOCK_ROWS, Packer
from panelrun.study.table import column_name

_DELIMITERS = ",;\t|"
_OPENING_CHARACTERS = 200_000
NumberedRow = tuple[int, list[str]]  # numbered as a spreadsheet shows it
SAMPLE_ROWS = 2 * limits.ROWS_ABOVE_HEADER + 20
_NAME_THE_HEADER = "name the header's row with `header_row:` beside `file:`"


def read_delimited(text: io.TextIOBase, source: FileSource, packer: Packer, key: str | None) -> None:
    csv.field_size_limit(limits.FILE_BYTES)
    opening = list(islice(text, SAMPLE_ROWS))
    opening += text.readlines(_OPENING_CHARACTERS)  # a cell may hold many lines
    delimiter = source.delimiter
    if opening and (stated := re.fullmatch(r'"?sep=(.)"?\s*', opening[0])):  # Excel's own way to say it
        delimiter, opening[0] = delimiter or stated[1], "\n"
    packer.delimiter = delimiter = delimiter or _find_delimiter(opening, source, key)
    rows = _rows(chain(opening, text), delimiter, _is_spaced(opening, delimiter), packer)
    read_grid(filled_rows(rows), packer, source.header_row, key)


def _is_spaced(opening: list[str], delimiter: str) -> bool:
    """Typed as `a, b`: a space (or a quoted cell) follows every delimiter, so it is no part of a cell."""
    unquoted = re.sub(r'"[^"]*"', '"', "".join(opening))
    following = re.findall(f"{re.escape(delimiter)}(?=([^\\r\\n]))", unquoted)
    return following[:1] == [" "] and set(following) <= {" ", '"'}


def _rows(lines: Iterable[str], delimiter: str, spaced: bool, packer: Packer) -> Iterator[list[str]]:
    done = 0
    try:
        # Strict, or one stray quote would swallow the rows after it.
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True):
            done += 1
            yield cells
    except csv.Error:
        raise packer.fail(
            done + 1, 'a cell opens with a quote (") but does not end with one; quote all of it and double those inside'
        ) from None


def _find_delimiter(opening: list[str], source: FileSource, key: str | None) -> str:
    """The one that sets the key column apart, or else that splits the most rows into the same number of cells."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(csv.reader(opening, delimiter=delimiter), (source.header_row or 1) - 1, None))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        has_key = any(
            len(cells) > 1 and key in [*map(column_name, cells)] for cells in rows[: limits.ROWS_ABOVE_HEADER]
        )
        scores[delimiter] = (has_key, max(widths.values(), default=0))
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best and (source.file.lower().endswith(".tsv") or len(best) < len(_DELIMITERS)):
        return "\t"
    if len(best) > 1 and scores[best[0]][1]:
        raise InputError(
            f"{source.file}: both {best[0]!r} and {best[1]!r} split its rows evenly; "
            "name the right one with `delimiter:` beside `file:`"
        )
    return best[0]


def filled_rows(rows: Iterable[list[str]]) -> Iterator[NumberedRow]:
    return ((number, cells) for number, cells in enumerate(rows, 1) if "".join(cells).strip())


def read_grid(rows: Iterator[NumberedRow], packer: Packer, header_row: int | None, key: str | None) -> None:
    """`key` is a column that the table is known to have, which marks the header beyond doubt."""
    if header_row is not None:
        rows = (row for row in rows if row[0] >= header_row)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample or (header_row is not None and sample[0][0] != header_row):
        raise packer.fail(header_row, "`header_row` is empty") if header_row else InputError(f"{packer.name} is empty")
    at = 0 if header_row else _find_header(sample, key, packer)
    number, header = sample[at]
    names = _column_names(header, number, packer)
    rows = chain(sample[at + 1 :], rows)
    while block := list(islice(rows, BLOCK_ROWS)):
        positions, cells = zip(*block, strict=True)
        if set(map(len, cells)) != {len(names)} or header in cells:
            cells = tuple(_fitted(row, header, packer) for row in block)
        columns = {}
        for index, (name, column) in enumerate(zip(names, zip(*cells, strict=True), strict=True)):
            if name or "".join(column).strip():
                if not name and index:
                    position = next(at for at, cell in zip(positions, column, strict=True) if cell.strip())
                    raise packer.fail(
                        position,
                        f"column {index + 1} has a value but no name in row {number}; name it, or {_NAME_THE_HEADER}",
                    )
                columns[name or "unnamed"] = column  # R and pandas write their row labels first, with no name
        packer.add(columns, positions)


def _width(cells: Sequence[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell.strip())


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(sample: list[NumberedRow], key: str | None, packer: Packer) -> int:
    candidates = sample[: limits.ROWS_ABOVE_HEADER + 1]
    for at, (_, cells) in enumerate(candidates):
        if key and key in map(column_name, cells):
            # A sheet that was sorted along with its header has data right above it.
            number, above = sample[at - 1]
            if at and number + 1 == sample[at][0] and _filled(above) >= _filled(cells) > 1 and above[0][:1] != "#":
                raise packer.fail(
                    number, f"this row is above the header but may be data; move it below, or {_NAME_THE_HEADER}"
                )
            return at
    widths = Counter(_width(cells) for _, cells in sample if _filled(cells) > 1)
    if not widths:
        return 0
    usual = max(widths, key=lambda width: (widths[width], width))
    at = next((at for at, (_, cells) in enumerate(candidates) if _filled(cells) > 1 and _width(cells) >= usual), 0)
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
            f"put quotes around a cell that holds the delimiter, or {_NAME_THE_HEADER}",
        )
    return at


def _column_names(header: list[str], number: int, packer: Packer) -> list[str]:
    names = [column_name(cell) for cell in header]
    for name, count in Counter([names[0] or "unnamed", *names[1:]]).items():
        if name and count > 1:
            raise packer.fail(number, f"{count} columns are named {name!r} (letter case aside); rename one")
    return names


def _fitted(row: NumberedRow, header: list[str], packer: Packer) -> list[str]:
    """Empty cells past the last column are nothing; any other misfit may be a broken row."""
    number, cells = row
    if cells == header:
        raise packer.fail(number, "the header is repeated here; remove this row")
    if len(cells) < _width(header) or _width(cells) > len(header):
        raise packer.fail(
            number,
            f"{len(cells)} cells where the header has {len(header)}; put quotes around a cell that holds "
            "the delimiter or a line break, and remove notes below the table",
        )
    return (cells + [""] * len(header))[: len(header)]
