"""CSV and TSV, and what they share with worksheets: checking every row against the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice

from panelrun.errors import InputError
from panelrun.study import limits
from panelrun.study.file_schema import FileSource
from panelrun.study.readers.compressed import ending
from panelrun.study.readers.headers import (
    NAME_THE_HEADER,
    NumberedRow,
    column_names,
    find_header,
    refuse_data_as_header,
    refuse_header_as_data,
    width,
)
from panelrun.study.readers.packed import BLOCK_ROWS, Packer
from panelrun.study.table import column_name

_DELIMITERS = ",;\t|"
_OPENING_CHARACTERS = 200_000
SAMPLE_ROWS = 2 * limits.ROWS_ABOVE_HEADER + 20


def read_delimited(text: io.TextIOBase, source: FileSource, packer: Packer, key: str | None) -> None:
    csv.field_size_limit(limits.FILE_BYTES)
    opening = list(islice(text, SAMPLE_ROWS))
    opening += text.readlines(_OPENING_CHARACTERS)  # a cell may hold many lines
    delimiter = source.delimiter
    if opening and (stated := re.fullmatch(r'"?sep=(.)"?\s*', opening[0])):  # Excel's own way to say it
        delimiter, opening[0] = delimiter or stated[1], "\n"
    packer.delimiter = delimiter = delimiter or _find_delimiter(opening, source, packer.name, key)
    rows = _rows(chain(opening, text), delimiter, _is_spaced(opening, delimiter), packer)
    read_grid(filled_rows(rows), packer, source, key)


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


def _find_delimiter(opening: list[str], source: FileSource, name: str, key: str | None) -> str:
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
        if source.column_names:
            has_key = bool(rows) and len(rows[0]) == len(source.column_names) > 1
        scores[delimiter] = (has_key, max(widths.values(), default=0))
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best and (ending(name) == ".tsv" or len(best) < len(_DELIMITERS)):
        return "\t"
    if len(best) > 1 and scores[best[0]][1]:
        raise InputError(
            f"{name}: both {best[0]!r} and {best[1]!r} split its rows evenly; "
            "name the right one with `delimiter:` beside `file:`"
        )
    return best[0]


def filled_rows(rows: Iterable[list[str]]) -> Iterator[NumberedRow]:
    return ((number, cells) for number, cells in enumerate(rows, 1) if "".join(cells).strip())


def read_grid(rows: Iterator[NumberedRow], packer: Packer, source: FileSource, key: str | None) -> None:
    """`key` is a column that the table is known to have, which marks the header beyond doubt."""
    (number, header), rows = _header_and_data(rows, packer, source, key)
    names = column_names(header, number, packer)
    # Files that were pasted together repeat their header, perhaps in another case or order, or after a byte-order mark.
    spellings = {each for cell in header for each in (cell, cell.lower(), cell.upper(), cell.title())}
    openings = spellings | {f"\ufeff{each}" for each in spellings} if source.check_header else set()
    while block := list(islice(rows, BLOCK_ROWS)):
        positions, cells = zip(*block, strict=True)
        for position, row in block:
            if row == header or (
                row[0] in openings and len(row) > 1 and sorted(map(column_name, row)) == sorted(names)
            ):
                raise packer.fail(position, "the header is repeated here; remove this row")
        if set(map(len, cells)) != {len(names)}:
            cells = tuple(_fitted(row, header, packer) for row in block)
        columns = {}
        for index, (name, column) in enumerate(zip(names, zip(*cells, strict=True), strict=True)):
            if name or "".join(column).strip():
                if not name and index:
                    position = next(at for at, cell in zip(positions, column, strict=True) if cell.strip())
                    raise packer.fail(
                        position,
                        f"column {index + 1} has a value but no name in row {number}; name it, or {NAME_THE_HEADER}",
                    )
                columns[name or "unnamed"] = column  # R and pandas write their row labels first, with no name
        packer.add(columns, positions)


def _header_and_data(
    rows: Iterator[NumberedRow], packer: Packer, source: FileSource, key: str | None
) -> tuple[NumberedRow, Iterator[NumberedRow]]:
    header_row, given = source.header_row, source.column_names
    start = header_row or (given and source.data_row) or 1
    rows = dropwhile(lambda row: row[0] < start, rows)
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample or (header_row is not None and sample[0][0] != header_row):
        raise packer.fail(header_row, "`header_row` is empty") if header_row else InputError(f"{packer.name} is empty")
    at = 0 if header_row or given else find_header(sample, key, packer)
    number, header = sample[at]
    below = sample if given and not header_row else sample[at + 1 :]
    if given and not width(header) <= len(given) <= len(header):
        raise packer.fail(number, f"this row has {len(header)} cells, and `columns` names {len(given)}")
    rows = dropwhile(lambda row: row[0] < (source.data_row or 1), chain(below, rows))
    first = list(islice(rows, SAMPLE_ROWS))
    if source.check_header and first and (given or first[0][1] != header):  # an exact repeat has its own message
        has_header = bool(header_row or not given)
        refuse_header_as_data(given if given and not has_header else header, first, packer, has_header=has_header)
        if not (header_row or given):
            refuse_data_as_header(sample[at], first, key, packer)
    return (number, given or header), chain(first, rows)


def _fitted(row: NumberedRow, header: list[str], packer: Packer) -> list[str]:
    """Empty cells past the last column are nothing; any other misfit may be a broken row."""
    number, cells = row
    if len(cells) < width(header) or width(cells) > len(header):
        raise packer.fail(
            number,
            f"{len(cells)} cells where the header has {len(header)}; put quotes around a cell that holds "
            "the delimiter or a line break, and remove notes below the table",
        )
    return (cells + [""] * len(header))[: len(header)]
