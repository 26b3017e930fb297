"""Replies that give a set of labels, on a line each or as a list."""

import re
from collections.abc import Mapping

from panelrun.errors import InputError
from panelrun.study.parsers import wording as w
from panelrun.study.parsers.result import Parsed, Parser, Unparseable, conflict, excerpt
from panelrun.study.parsers.schema import LabelsSpec, ParseSpec
from panelrun.study.parsers.short_answers import undecorated

_BULLET = re.compile(r"(?:[-*•+–]|\(?[0-9]+[.)])\s+")
_NONE = ""  # in place of a field's name
_HEADING = w.Wording(
    rf"{w.OPENERS}(?:(?:the |my )?(?:final |correct )?(?:answers|labels|(?<=correct )(?:options|choices))"
    rf"(?: are:?|[*]{{0,2}}:)|(?:the |my )?(?:final |correct )?{w.STATES.pattern})"
)
_SEPARATOR = rf"(?:[,;、&+](?: ?{w.words('and')})?|{w.words('and und et y e и', '和 与 及 と')})"


def _plain(line: str) -> str:
    return " ".join(undecorated(line).replace("’", "'").casefold().split())


def labels_parser(spec: LabelsSpec, declared: ParseSpec) -> Parser:
    field_of: dict[str, str] = {}
    for field, spellings in [*spec.names.items(), (_NONE, spec.none)]:
        for spelling in spellings:
            if field_of.setdefault(_plain(spelling), field) != field:
                raise InputError(f"{spelling!r} stands for two labels")
    spelt = "|".join(map(re.escape, sorted(field_of, key=len, reverse=True)))
    label = re.compile(rf"(?:{spelt})" + (r"\Z" if spec.match == "whole_line" else r"(?![^\W_])"))
    folded = {w.fold(spelling): field for spelling, field in field_of.items()}
    one = rf"(?P<label>(?-i:{'|'.join(map(re.escape, sorted(folded, key=len, reverse=True)))}))(?!{w.LETTER}|\d)"
    listed = w.Wording(rf"(?:\A|{_SEPARATOR}|(?<= )){w.OPENERS}{one}{w.CLOSERS}")

    def in_list(line: str) -> list[str] | None:
        """The fields of a line that holds nothing but labels, after any heading such as "Answer:"."""
        line = w.fold(line)
        if heading := _HEADING.forward.match(line):
            line = line[heading.end() :]
        letters = list(undecorated(line))
        if "".join(letters).isupper() and letters == sorted(set(letters)) and all(map(str.isascii, letters)):
            line = ",".join(letters) if _plain(line) not in folded else line  # ACD
        plain, end, fields = _plain(line).rstrip(".!。।"), 0, []
        while end < len(plain) and (found := listed.forward.match(plain, end)):
            fields.append(folded[found["label"]])
            end = found.end()
        return fields if end == len(plain) and (fields or heading) else None

    def in_line(line: str) -> list[str] | None:
        bullet = _BULLET.match(line)
        bare = line[bullet.end() :] if bullet else line
        if match := label.match(_plain(line)) or (bullet and label.match(_plain(bare))):
            return [field_of[match[0]]]
        return in_list(bare) if spec.match == "whole_line" and not declared.strict else None

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        found: set[str] = set()
        headed: dict[frozenset[str], str] = {}
        for line in filter(None, map(str.strip, text.splitlines())):
            if (fields := in_line(line)) is None and spec.other_lines == "unparseable":
                return Unparseable("unknown_label", f"{excerpt(line)} is not a label")
            found.update(fields or ())
            if fields and ":" in line and not declared.strict and spec.match == "whole_line" and _HEADING.starts(line):
                headed[frozenset(fields)] = line
        if len(headed) > 1:
            return conflict(*list(headed.values())[:2])
        if not found:
            return Unparseable("no_labels", f"neither a label nor {spec.none[0]}")
        marked = sorted(found - {_NONE})
        if marked and _NONE in found and spec.none_with_labels == "unparseable":
            return conflict(spec.none[0], spec.names[marked[0]][0])
        return {field: field in found for field in spec.names} | {"labels": ",".join(marked), "n_labels": len(marked)}

    return Parser(parse, dict.fromkeys(spec.names, "BOOLEAN") | {"labels": "VARCHAR", "n_labels": "BIGINT"})
