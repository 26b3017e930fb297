"""Replies that are one choice, one number, or a set of labels with one on each line."""

import re
from collections.abc import Mapping

from panelrun.errors import InputError
from panelrun.study.parsers.result import SQL_TYPES, Parsed, Parser, Unparseable, conflict, excerpt, field_reader
from panelrun.study.parsers.schema import ChoiceSpec, LabelsSpec, NumberSpec

_DECORATION = "*_`\"'“”‘’ \t\r\n"
_BULLET = re.compile(r"(?:[-*•+–]|\(?[0-9]+[.)])\s+")
_NONE = ""  # in place of a field's name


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
