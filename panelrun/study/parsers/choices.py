"""The values that a declared parser can give each field, where those are few."""

import re
from collections.abc import Sequence

from panelrun.study.parsers.schema import ParseSpec

_GROUP = re.compile(r"\(\?P?<(\w+)>(?:((?:[^][\\(){}.*+?^$]|\\\W)+|\[\w+\])\))?")  # and its text, if that is plain
_LOOSE_FLAGS = re.compile(r"\(\?[a-zA-Z0-9]*[ix]")  # with these, a group's text is not what its pattern spells


def declared_choices(parse: ParseSpec | None) -> dict[str, Sequence[str]]:
    """By field, where the parser allows only some."""
    if parse is None:
        return {}
    if parse.choice:
        return {parse.choice.field: parse.choice.options}
    fields = {**parse.types, **(parse.json_ or {})}
    found = _alternatives(" ".join(parse.lines or [parse.regex or ""]))
    as_text = {name: texts for name, texts in found.items() if name not in fields or fields[name].type == "text"}
    return as_text | {name: field.choices for name, field in fields.items() if field.choices}


def _alternatives(pattern: str) -> dict[str, Sequence[str]]:
    """The named groups that list their texts, as `(?P<verdict>AGREE|DISAGREE)` and `(?P<letter>[ABCD])` do."""
    pattern = re.sub(r"\[([A-Za-z])-([A-Za-z])\]", lambda ends: f"[{_letters(ends[1], ends[2])}]", pattern)
    groups = [] if _LOOSE_FLAGS.search(pattern) else _GROUP.findall(pattern)
    found: dict[str, list[str]] = {name: [] for name, _ in groups}
    for name, body in groups:
        texts = body[1:-1] if body.startswith("[") else re.split(r"(?<!\\)\|", body)
        found[name] += [re.sub(r"\\(.)", r"\1", text) for text in texts]
    return {name: texts for name, texts in found.items() if (name, "") not in groups}


def _letters(first: str, last: str) -> str:
    return "".join(map(chr, range(ord(first), ord(last) + 1)))
