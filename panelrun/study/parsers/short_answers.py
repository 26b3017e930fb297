"""Replies that are one choice, one number, a set of labels with one on each line, or a JSON object's fields."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from panelrun.errors import InputError
from panelrun.study.parsers.result import SQL_TYPES, Parsed, Parser, Unparseable, conflict, excerpt, field_reader
from panelrun.study.parsers.schema import ChoiceSpec, JsonField, LabelsSpec, NumberSpec

_DECORATION = "*_`\"'“”‘’ \t\r\n"
_BULLET = re.compile(r"(?:[-*•+–]|\(?[0-9]+[.)])\s+")
_NONE = ""  # in place of a field's name
_OBJECT_START = re.compile(r'\{\s*+"')
_MISSING = object()


def undecorated(text: str) -> str:
    """Without emphasis, quotes or a closing full stop."""
    return text.strip().strip(_DECORATION).removesuffix(".").strip(_DECORATION)


def choice_parser(spec: ChoiceSpec) -> Parser:
    options = {undecorated(option).casefold(): option for option in spec.options}
    if len(options) < len(spec.options) or "" in options:
        raise InputError("the options must differ by more than letter case, quotes or emphasis; else use `regex`")
    longest_first = sorted(options, key=len, reverse=True)
    mention = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        answer = undecorated(text).casefold()
        if answer in options:
            return {spec.field: options[answer]}
        mentioned = list(dict.fromkeys(mention.findall(answer)))
        if len(mentioned) > 1:
            return conflict(options[mentioned[0]], options[mentioned[1]])
        return Unparseable("no_match", f"{excerpt(text)} is not one of the options alone")

    return Parser(parse, {spec.field: "VARCHAR"})


def number_parser(spec: NumberSpec) -> Parser:
    read = field_reader(spec.field, spec)

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        value = read(undecorated(text))
        return value if isinstance(value, Unparseable) else {spec.field: value}

    return Parser(parse, {spec.field: SQL_TYPES[spec.type]})


def _plain(line: str) -> str:
    return " ".join(undecorated(line).replace("’", "'").casefold().split())


def labels_parser(spec: LabelsSpec) -> Parser:
    field_of: dict[str, str] = {}
    for field, spellings in [*spec.names.items(), (_NONE, spec.none)]:
        for spelling in spellings:
            if field_of.setdefault(_plain(spelling), field) != field:
                raise InputError(f"{spelling!r} stands for two labels")
    spelt = "|".join(map(re.escape, sorted(field_of, key=len, reverse=True)))
    label = re.compile(rf"(?:{spelt})" + (r"\Z" if spec.match == "whole_line" else r"(?![^\W_])"))

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        found = set()
        for line in filter(None, map(str.strip, text.splitlines())):
            bullet = _BULLET.match(line)
            match = label.match(_plain(line)) or (bullet and label.match(_plain(line[bullet.end() :])))
            if match:
                found.add(field_of[match[0]])
            elif spec.other_lines == "unparseable":
                return Unparseable("unknown_label", f"{excerpt(line)} is not a label")
        if not found:
            return Unparseable("no_labels", f"neither a label nor {spec.none[0]}")
        marked = sorted(found - {_NONE})
        if marked and _NONE in found and spec.none_with_labels == "unparseable":
            return conflict(spec.none[0], spec.names[marked[0]][0])
        return {field: field in found for field in spec.names} | {"labels": ",".join(marked), "n_labels": len(marked)}

    return Parser(parse, dict.fromkeys(spec.names, "BOOLEAN") | {"labels": "VARCHAR", "n_labels": "BIGINT"})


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
    """The object may stand among prose or in a fence."""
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
