"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from panelrun.errors import InputError
from panelrun.study import limits
from panelrun.study.base import FileSource
from panelrun.study.readers.grid import SAMPLE_ROWS, filled_rows, read_grid
from panelrun.study.readers.packed import Packer
from panelrun.study.table import column_name

_DELIMITERS = ",;\t|"
_OPENING_CHARACTERS = 200_000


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
