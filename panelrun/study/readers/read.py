"""From a named file's bytes to a table, by the file's ending."""

import codecs
import io
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from panelrun.errors import InputError, suggest
from panelrun.study.base import FileSource
from panelrun.study.files import files_in_folder
from panelrun.study.readers.delimited import read_delimited
from panelrun.study.readers.packed import Packer
from panelrun.study.readers.records import read_json, read_json_lines, read_records
from panelrun.study.sql_values import ALWAYS_TEXT, Declared
from panelrun.study.table import Table, column_name

_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json_lines"),
    **dict.fromkeys((".xlsx", ".xlsm", ".ods"), "workbook"),
    ".json": "json",
    ".parquet": "parquet",
}
_OPTIONS = {"delimiter": ("delimited",), "sheet": ("workbook",), "header_row": ("delimited", "workbook")}
_UNITS = {"json_lines": "line", "json": "record", "folder": "file"}


def read_table(source: FileSource, files: Mapping[str, bytes], *, key: str | None = None) -> Table:
    """`key` is the column that names each row's item, in a table of items or of replies."""
    kind = _KINDS.get(PurePosixPath(source.file).suffix.lower()) if source.file in files else "folder"
    if kind is None:
        raise InputError(f"{source.file}: a table is a folder of text files, or a file ending in {', '.join(_KINDS)}")
    for option, kinds in _OPTIONS.items():
        if getattr(source, option) is not None and kind not in kinds:
            raise InputError(f"`{option}` does not apply to {source.file}; remove it")
    data = files.get(source.file, b"")
    packer = Packer(source.file, _UNITS.get(kind, "row"), data)
    if kind == "folder":
        read_records(enumerate(_folder_records(source, files), 1), packer)
    elif kind == "workbook":
        from panelrun.study.readers.workbook import read_workbook

        read_workbook(data, source, packer, key)
    elif kind == "parquet":
        from panelrun.study.readers.parquet import read_parquet

        read_parquet(data, packer, find_attachments=source.binary == "attachment")
    else:
        _read_text(kind, data, source, packer, key)
    return _table(packer, source, for_prompts=key is not None)


def inline_table(items: Iterable[Mapping[str, str]]) -> Table:
    packer = Packer("the list of items", "entry")
    read_records(enumerate((tuple(item.items()) for item in items), 1), packer)
    return _table(packer, None, for_prompts=True)


def decode(data: bytes, name: str, encoding: str = "utf-8") -> str:
    try:
        return data.decode(_codec(encoding))
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}, line {line}: this is not {encoding} text; save the file as UTF-8, or name a table's "
            "encoding beside `file:`, as in `encoding: cp1252` or `encoding: utf-16`"
        ) from None


def _codec(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"there is no encoding {encoding!r}; common ones are utf-8, utf-16 and cp1252") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _read_text(kind: str, data: bytes, source: FileSource, packer: Packer, key: str | None) -> None:
    text = io.TextIOWrapper(packer.stream, _codec(source.encoding), newline="")
    try:
        if kind == "delimited":
            read_delimited(text, source, packer, key)
        elif kind == "json":
            read_json(text, packer)
        else:
            read_json_lines(text, packer)
    except UnicodeError:
        decode(data, source.file, source.encoding)  # fails too, and knows the line
        raise InputError(f"{source.file} is not {source.encoding} text") from None


def _folder_records(source: FileSource, files: Mapping[str, bytes]) -> Iterable[tuple[tuple[str, str], ...]]:
    for inside, name in files_in_folder(source.file, files).items():
        yield ("id", str(PurePosixPath(inside).with_suffix(""))), ("text", decode(files[name], name, source.encoding))


def _declared(source: FileSource, columns: Collection[str]) -> Declared:
    def column(header: str, option: str) -> str:
        if (name := column_name(header)) not in columns:
            raise InputError(f"`{option}`: {source.file} has no column {header!r}; {suggest(name, columns)}")
        if name in ALWAYS_TEXT and (option == "missing" or source.types[header] != "text"):
            raise InputError(f"`{option}`: {header!r} is always text as written; remove it here, or rename the column")
        return name

    missing = source.missing
    if isinstance(missing, list):
        missing = {name: missing for name in columns if name not in ALWAYS_TEXT}
    return Declared(
        {column(header, "types"): kind for header, kind in source.types.items()},
        {column(header, "missing"): frozenset(map(str.strip, cells)) for header, cells in (missing or {}).items()},
        source.force_numbers,
    )


def _table(packer: Packer, source: FileSource | None, *, for_prompts: bool) -> Table:
    if not packer.positions:
        raise InputError(f"{packer.name} has no rows of data")
    columns = packer.columns()
    table = Table(
        packer.name,
        columns,
        packer.positions,
        packer.unit,
        decimal=source.decimal if source else None,
        semicolons=packer.delimiter == ";",
        for_prompts=for_prompts,
        declared=_declared(source, columns) if source else Declared(),
        embedded=packer.embedded,
        is_inline=source is None,
    )
    if packer.unit == "row":
        table.refuse_units_row()
    table.refuse_total_row()
    return table
