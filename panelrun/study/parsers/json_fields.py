"""Typed fields out of a JSON object, which may stand among prose or in a fence."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from panelrun.study.parsers.result import SQL_TYPES, Parsed, Parser, Unparseable, conflict, excerpt, field_reader
from panelrun.study.parsers.schema import JsonField

_OBJECT_START = re.compile(r'\{\s*+"')
_MISSING = object()


class _ConflictError(Exception):
    pass


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise _ConflictError({key: found[key]}, {key: value})
    return found


# Numbers stay text, so that 4 and "4" pass through one reader.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_conflicts, parse_int=str, parse_float=str, parse_constant=str, strict=False
)


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """A broken object raises rather than being passed over: it, or a part of it, might be the real answer."""
    end = 0
    while start := _OBJECT_START.search(text, end):
        found, end = _DECODER.raw_decode(text, start.start())
        yield found


def _look_up(found: Any, name: str, spec: JsonField) -> Any:
    for key in spec.key or [name]:
        found = found.get(key, _MISSING) if isinstance(found, dict) else _MISSING
    return found.get(spec.inside, _MISSING) if spec.inside and isinstance(found, dict) else found


def json_parser(specs: Mapping[str, JsonField], drop_invalid: bool) -> Parser:
    readers = {name: field_reader(name, spec) for name, spec in specs.items()}

    def read(name: str, value: Any) -> Any:
        if value is _MISSING:
            return Unparseable("missing_field", f"no {name}")
        if value is None:
            return None if specs[name].na else Unparseable("null_field", f"{name} is null")
        if isinstance(value, bool):
            return readers[name](str(value).lower())
        if isinstance(value, str):
            return readers[name](value.encode(errors="replace").decode())  # \\ud800 is valid JSON but no character
        return Unparseable("invalid_value", f"{name} is {excerpt(value)}, not a single value")

    def answers(text: str) -> Iterator[dict[str, Any]]:
        for found in _objects(text):
            values = {name: _look_up(found, name, spec) for name, spec in specs.items()}
            if any(value is not _MISSING for value in values.values()):
                yield {name: read(name, value) for name, value in values.items()}

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        try:
            found = list(answers(text))
        except _ConflictError as twice:
            return conflict(*twice.args)
        except (ValueError, RecursionError) as error:
            return Unparseable("invalid_json", getattr(error, "msg", "nested too deeply"))
        if not found:
            has_object = _OBJECT_START.search(text)
            return read(next(iter(specs)), _MISSING) if has_object else Unparseable("no_json", "no JSON object")
        fields = found[0]
        if other := next((other for other in found if other != fields), None):
            name = next(name for name in fields if fields[name] != other[name])
            return Unparseable("conflicting_answers", f"two objects differ in {name}")
        invalid = {name: value for name, value in fields.items() if isinstance(value, Unparseable)}
        if invalid and (not drop_invalid or len(invalid) == len(fields)):
            return next(iter(invalid.values()))
        return fields | dict.fromkeys(invalid) | {"dropped": ",".join(invalid) or None} if drop_invalid else fields

    field_types = {name: SQL_TYPES[spec.type] for name, spec in specs.items()}
    return Parser(parse, field_types | {"dropped": "VARCHAR"} if drop_invalid else field_types)
