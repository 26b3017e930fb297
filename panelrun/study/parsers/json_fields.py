"""The fields of a JSON object, which may stand among prose or in a fence."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from panelrun.study.parsers.remarks import is_cited, is_remarked_on, refuses
from panelrun.study.parsers.result import (
    SQL_TYPES,
    Notation,
    Parsed,
    Parser,
    Unparseable,
    conflict,
    excerpt,
    field_reader,
)
from panelrun.study.parsers.schema import JsonField, ParseSpec

_OBJECT_START = re.compile(r'\{\s*+"')
_LOOSE_START = re.compile(r"""\{\s*+(?:["'“]|[^\W\d]\w*+\s*+:|//)""")
_TOKEN = re.compile(
    r"""(?s)"(?P<double>(?:[^"\\]|\\.)*+)"|(?<!\w)'(?P<single>(?:[^'\\\n]|\\.)*+)'|“(?P<curly>[^“”\n]*+)”"""
    r"""|(?P<idle>//[^\n]*+|,(?=\s*+[}\]]))|(?P<key>[^\W\d]\w*+)(?=\s*+:)|(?P<stop>```|")|\w++|\s++|."""
)
_ESCAPE = re.compile(r"""(?s)\\(?:u[0-9a-fA-F]{4}|["\\/]|(?P<control>[bfnrt])|(?P<other>.))|(?P<quote>")""")
_LATEX = re.compile(r"\\(?:[bfrt][a-z]|n(?:eq?|u|abla|ot|eg)\b)")
_IN_JSON = {"True": "true", "False": "false", "None": "null", "：": ":", "，": ","}
_MISSING = object()
_Placed = tuple[int, int, dict[str, Any]]  # an object, after its start and end


class _ConflictError(Exception):
    pass


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise _ConflictError({key: found[key]}, {key: value})
    return found


class _Numeral(str):
    """A number that had no quotes, and so is in JSON's notation whatever the study's."""


# Numbers stay text, so that 4 and "4" pass through one reader.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_conflicts, parse_int=_Numeral, parse_float=_Numeral, parse_constant=str, strict=False
)


def _valid_objects(text: str) -> Iterator[_Placed]:
    """Each with its place. A broken object raises: it, or a part of it, might be the real answer."""
    end = 0
    while start := _OBJECT_START.search(text, end):
        found, end = _DECODER.raw_decode(text, start.start())
        yield start.start(), end, found


def _loose_objects(text: str, keys: Collection[str]) -> Iterator[_Placed]:
    """As Python or JavaScript would write them too. A broken one is passed over, unless it may hold the answer."""
    end, is_valid = 0, True
    while start := _LOOSE_START.search(text, end):
        if is_valid:  # tried only until it fails, as each failure takes a pass over the text
            try:
                found, end = _DECODER.raw_decode(text, start.start())
                yield start.start(), end, found
                continue
            except ValueError:
                is_valid = False
        respelt, end = _respelt(text, start.start())
        try:
            yield start.start(), end, _DECODER.decode(respelt)
        except ValueError:
            following = _LOOSE_START.search(text, end)
            written = text[start.start() : following.start() if following else None].casefold()
            if any(re.search(rf"""(?<!\w){re.escape(key)}["'”]?\s*+:""", written) for key in keys):
                raise


def _respelt(text: str, start: int) -> tuple[str, int]:
    """The object that starts here in JSON's own spelling, and where it ends."""
    pieces, depth = [], 0
    for token in _TOKEN.finditer(text, start):
        if token.lastgroup in ("double", "single", "curly", "key"):
            pieces.append(_string(token[token.lastgroup]))
        elif token.lastgroup != "idle":
            pieces.append(_IN_JSON.get(token[0], token[0]))
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth or token.lastgroup == "stop":
            break
    return "".join(pieces), token.end()


def _string(content: str) -> str:
    """Where one backslash is plainly LaTeX's, so is that of \\frac or \\times."""
    has_latex = any(escape["other"] not in (None, "'") for escape in _ESCAPE.finditer(content))

    def escaped(escape: re.Match[str]) -> str:
        if escape["other"] == "'":
            return "'"
        is_literal = escape["other"] or (has_latex and escape["control"] and _LATEX.match(content, escape.start()))
        return f"\\{escape[0]}" if is_literal or escape["quote"] else escape[0]

    return f'"{_ESCAPE.sub(escaped, content)}"'


def _member(found: Any, key: str, any_case: bool) -> Any:
    if not isinstance(found, dict):
        return _MISSING
    if key in found or not any_case:
        return found.get(key, _MISSING)
    alike = [(key, value) for written, value in found.items() if written.casefold() == key.casefold()]
    return _without_conflicts(alike).get(key, _MISSING)


def _look_up(found: Any, name: str, spec: JsonField, any_case: bool) -> Any:
    for key in spec.key or [name]:
        found = _member(found, key, any_case)
    return _member(found, spec.inside, any_case) if spec.inside and isinstance(found, dict) else found


def _own(text: str, placed: list[_Placed]) -> list[dict[str, Any]]:
    """The objects that the reply gives as its answer, to judge by the prose around them."""
    starts, ends = [start for start, _, _ in placed], [end for _, end, _ in placed]
    prose = [text[end:start] for end, start in zip([0, *ends], [*starts, len(text)], strict=True)]
    if all(each.strip() in ("", "```", "```json") for each in prose):  # as in most replies
        return [fields for _, _, fields in placed]
    if any(map(refuses, prose)):
        return []
    return [
        fields
        for (start, _, fields), before, after in zip(placed, prose, prose[1:], strict=False)
        if not (is_cited(text, start) or is_remarked_on(before, after))
    ]


def json_parser(specs: Mapping[str, JsonField], declared: ParseSpec) -> Parser:
    drop_invalid, is_strict = declared.drop_invalid, declared.strict
    readers = {name: field_reader(name, spec, Notation.of(declared)) for name, spec in specs.items()}
    numerals = {name: field_reader(name, spec, Notation()) for name, spec in specs.items()}
    keys = {(spec.key or [name])[0].casefold() for name, spec in specs.items()}

    def read(name: str, value: Any) -> Any:
        if value is _MISSING:
            return Unparseable("missing_field", f"no {name}")
        if value is None:
            return None if specs[name].na else Unparseable("null_field", f"{name} is null")
        if isinstance(value, bool):
            return readers[name](str(value).lower())
        if isinstance(value, _Numeral):
            return numerals[name](value)
        if isinstance(value, str):
            return readers[name](value.encode(errors="replace").decode())  # \\ud800 is valid JSON but no character
        return Unparseable("invalid_value", f"{name} is {excerpt(value)}, not a single value")

    def answers(text: str) -> Iterator[_Placed]:
        for start, end, found in _valid_objects(text) if is_strict else _loose_objects(text, keys):
            values = {name: _look_up(found, name, spec, not is_strict) for name, spec in specs.items()}
            if any(value is not _MISSING for value in values.values()):
                yield start, end, {name: read(name, value) for name, value in values.items()}

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        try:
            placed = list(answers(text))
        except _ConflictError as twice:
            return conflict(*twice.args)
        except (ValueError, RecursionError) as error:
            return Unparseable("invalid_json", getattr(error, "msg", "nested too deeply"))
        own = [fields for _, _, fields in placed] if is_strict or not placed else _own(text, placed)
        if placed and not own:
            return Unparseable("no_json", "it quotes a JSON object, but does not give it as its answer")
        # A quoted object must still agree: the words before it may mislead.
        found = own[-1:] if declared.takes_last_match else [fields for _, _, fields in placed]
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
