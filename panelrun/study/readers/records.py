"""JSON, JSON Lines and other lists of records. Numbers keep their spelling; nested values become JSON text."""

import io
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, islice
from typing import Any

from panelrun.errors import InputError
from panelrun.study import limits
from panelrun.study.readers.packed import BLOCK_ROWS, Packer
from panelrun.study.table import column_name


class _Literal(str):
    """A number as it was written."""

    __slots__ = ()


# An object is read as a tuple of its pairs, so that a repeated key is seen.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_Literal, parse_float=_Literal, parse_constant=_Literal)
_TOO_DEEP = f"nested more than {limits.NESTING} levels deep"


def json_value(text: str) -> Any:
    """As `read_records` takes it."""
    return _DECODER.decode(text)


def read_json_lines(text: io.TextIOBase, packer: Packer) -> None:
    def records() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(text, 1):
            if line := line.strip():
                try:
                    record, end = _DECODER.raw_decode(line)
                except json.JSONDecodeError as error:
                    hint = "a JSON list needs the ending .json" if line[0] == "[" else "each line is one object"
                    raise packer.fail(number, f"not valid JSON ({error.msg}); {hint}") from None
                except RecursionError:
                    raise packer.fail(number, _TOO_DEEP) from None
                if end < len(line):
                    raise packer.fail(number, "something follows the object; each line is one object")
                yield number, record

    read_records(records(), packer)


def read_json(text: io.TextIOBase, packer: Packer, *, is_one_of_many: bool) -> None:
    """Among a glob's matches, an object that holds no list of objects is one row, as each problem of MATH is."""
    try:
        document = _DECODER.decode(text.read())
    except json.JSONDecodeError as error:
        hint = "; a file with one object on each line needs the ending .jsonl" if error.msg == "Extra data" else ""
        raise InputError(f"{packer.name}, line {error.lineno}: not valid JSON ({error.msg}){hint}") from None
    except RecursionError:
        raise InputError(f"{packer.name}: {_TOO_DEEP}") from None
    if isinstance(document, tuple):
        lists = [value for _, value in document if value and isinstance(value, list) and isinstance(value[0], tuple)]
        is_row = is_one_of_many and not lists and not all(isinstance(value, tuple) for _, value in document)
        document = lists[0] if len(lists) == 1 else [document] if is_row else None
    if not isinstance(document, list):
        raise InputError(
            f"{packer.name} must be a list of objects, or an object that holds exactly one such list; "
            'for files of one row each, write a glob, as in `file: "test/*.json"`'
        )
    read_records(enumerate(document, 1), packer)


def read_records(records: Iterable[tuple[int, Any]], packer: Packer) -> None:
    remaining = iter(records)
    while block := list(islice(remaining, BLOCK_ROWS)):
        for position, record in block:
            if not isinstance(record, tuple) or not record:
                raise packer.fail(position, 'must be an object with named values, as in {"id": "a", "text": "…"}')
        columns: dict[str, list[str]] = {}
        done = 0
        for keys, alike in groupby((tuple(zip(*record, strict=True)) for _, record in block), lambda pair: pair[0]):
            rows = [values for _, values in alike]
            try:
                for name, values in zip(_column_names(keys), zip(*rows, strict=True), strict=True):
                    cells = columns.get(name) or columns.setdefault(name, [""] * len(block))
                    cells[done : done + len(rows)] = [v if isinstance(v, str) else cell_text(v) for v in values]
            except ValueError as error:
                raise packer.fail(block[done][0], str(error)) from None
            if len(columns) > limits.TABLE_COLUMNS:
                raise packer.fail(block[done][0], f"a table may have {limits.TABLE_COLUMNS:,} columns at most")
            done += len(rows)
        packer.add(columns, [position for position, _ in block])


@lru_cache(maxsize=64)
def _column_names(keys: tuple[str, ...]) -> list[str]:
    names = [column_name(key.encode(errors="replace").decode()) or "unnamed" for key in keys]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"the key {repeated!r} is written twice (letter case aside); remove one")
    return names


def cell_text(value: Any) -> str:
    return "" if value is None else _json_text(value, 1)


def _json_text(value: Any, depth: int) -> str:
    if depth > limits.NESTING:
        raise ValueError(f"a value from here on is {_TOO_DEEP}")
    if isinstance(value, tuple):
        return "{" + ", ".join(f"{_json_text(key, depth)}: {_json_text(v, depth + 1)}" for key, v in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_json_text(entry, depth + 1) for entry in value) + "]"
    return value if isinstance(value, _Literal) else json.dumps(value, ensure_ascii=False)
