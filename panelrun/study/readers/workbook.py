"""Excel and OpenDocument workbooks."""

import datetime
import io
import re
import zipfile
import zlib
from decimal import Decimal

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from panelrun.errors import InputError, suggest
from panelrun.study import limits
from panelrun.study.file_schema import FileSource
from panelrun.study.readers.delimited import filled_rows, read_grid
from panelrun.study.readers.packed import Packer

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]{1,7})"[^>/]*>')


def read_workbook(data: bytes, source: FileSource, packer: Packer, key: str | None) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.FILE_BYTES:
                raise InputError(f"{packer.name} unpacks to more than {limits.FILE_BYTES:,} bytes")
            _refuse_far_cells(archive, packer.name)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = workbook.get_sheet_by_name(_sheet_name(workbook, source, packer.name), load_merged_cells=True)
        rows = sheet.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{packer.name} cannot be read as a workbook ({error}); save it again, or as CSV") from None
    # A cell merged downwards belongs to each of its rows, but is stored only in the first.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(value != "" for value in row):
                row[left] = rows[top][left]
    read_grid(filled_rows([_as_text(value) for value in row] for row in rows), packer, source, key)


def _refuse_far_cells(archive: zipfile.ZipFile, name: str) -> None:
    """The library holds every cell up to the farthest value, and ends the process if they do not fit in memory."""
    for sheet in (member for member in archive.namelist() if member.startswith("xl/worksheets/")):
        filled, letters, rows = 0, b"", 0
        with archive.open(sheet) as xml:
            while chunk := xml.read(16 * limits.MB):
                if cells := _FILLED_CELL.findall(chunk):
                    filled, rows = filled + len(cells), max(rows, int(cells[-1][1]))
                    letters = max({letters, *(cell[0] for cell in cells)}, key=lambda each: (len(each), each))
        columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
        if rows * columns > max(limits.SPARSE_SHEET_CELLS, 20 * filled):
            raise InputError(
                f"{name}: a sheet has {filled:,} values but reaches to column {letters.decode()} and row {rows}; "
                "delete the stray cells out there"
            )


def _sheet_name(workbook: CalamineWorkbook, source: FileSource, file: str) -> str:
    if source.sheet is not None:
        if source.sheet not in workbook.sheet_names:
            hint = suggest(source.sheet, workbook.sheet_names)
            raise InputError(f"{file} has no sheet {source.sheet!r}; {hint}")
        return source.sheet
    visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]
    widths = {name: workbook.get_sheet_by_name(name, load_merged_cells=False).width for name in visible}
    # A sheet with one column, beside one with a table, holds notes.
    filled = [name for name in visible if widths[name] > 1] or [name for name in visible if widths[name]]
    if len(filled) > 1:
        raise InputError(f"{file} has the sheets {', '.join(filled)}; name one with `sheet:` beside `file:`")
    if not filled:
        raise InputError(f"{file} is empty")
    return filled[0]


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{Decimal(f'{value:.15g}'):f}"  # the 15 digits that a spreadsheet shows, so 7 and not 7.0
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
