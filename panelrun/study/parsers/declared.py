"""From `parse:` to a parser, which reads the whole reply, the text after a marker, or what is boxed."""

import re
from collections.abc import Iterator, Mapping

from panelrun.study.parsers.code_blocks import code_parser
from panelrun.study.parsers.json_fields import json_parser
from panelrun.study.parsers.labels import labels_parser
from panelrun.study.parsers.patterns import lines_parser, regex_parser
from panelrun.study.parsers.result import Mention, Parsed, Parser, Unparseable, conflict
from panelrun.study.parsers.schema import ParseSpec
from panelrun.study.parsers.short_answers import choice_parser, number_parser
from panelrun.study.parsers.wording import fold

ANSWER = "answer"  # the field of a marker or a box that has no parser beside it
_BRACES = re.compile(r"(?s)(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>\w)(?=\.?\$)|\\.|[{}]")
_Span = tuple[int, int]


def declared_parser(spec: ParseSpec, python: Parser | None) -> Parser:
    parser = python or _of_its_kind(spec)
    return _in_parts(parser, spec) if spec.reads_parts else parser


def _of_its_kind(spec: ParseSpec) -> Parser:
    if spec.regex:
        return regex_parser(spec.regex, spec)
    if spec.lines:
        return lines_parser(spec.lines, spec)
    if spec.choice:
        return choice_parser(spec.choice, spec)
    if spec.number:
        return number_parser(spec.number, spec)
    if spec.code:
        return code_parser(spec.code, spec)
    if spec.json_:
        return json_parser(spec.json_, spec)
    if spec.labels:
        return labels_parser(spec.labels, spec)
    return Parser(lambda text, _item: {ANSWER: text.strip()}, {ANSWER: "VARCHAR"})


def _in_parts(parser: Parser, spec: ParseSpec) -> Parser:
    lack = Unparseable("no_marker", "nothing is in \\boxed{…}" if spec.boxed else f"nothing follows {spec.after!r}")
    starts_word = "(?<![a-z0-9])" * bool(re.match("[a-zA-Z0-9]", spec.after or ""))  # "A:" is not the end of "idea:"
    spelt = re.escape(spec.after or "")
    if spelt[1:].endswith(":") and not spec.strict:  # **Answer**: B
        spelt = spelt[:-1] + "[*_]{0,2}[:：]"
    marker = re.compile(starts_word + spelt, re.IGNORECASE) if spelt else None

    def parts(text: str) -> list[_Span]:
        spans = list(_after(marker, text)) if marker else [(0, len(text))]
        if spec.boxed:
            spans = [box for start, end in spans for box in _boxes(text, start, end)]
        spans = spans[-1:] if spec.last else spans
        return spans if all(text[start:end].strip() for start, end in spans) else []

    def parse(text: str, item: Mapping[str, str]) -> Parsed:
        results = [parser.parse(text[start:end], item) for start, end in parts(text)]
        for result in results:
            if isinstance(result, Unparseable):
                return result
            if result != results[0]:
                return conflict(results[0], result)
        return results[0] if results else lack

    def find(text: str) -> Mention | Unparseable:
        assert parser.find
        for start, end in parts(text)[:1]:
            if isinstance(found := parser.find(text[start:end]), Unparseable):
                return found
            shift = len(fold(text[:start]))
            return found._replace(start=found.start + shift, end=found.end + shift)
        return lack

    given = parser.given
    return Parser(parse, parser.field_types, parser.find and find, given and (lambda of: _in_parts(given(of), spec)))


def _after(marker: re.Pattern[str], text: str) -> Iterator[_Span]:
    """From each marker to the next."""
    found = list(marker.finditer(text))
    for this, following in zip(found, [*found[1:], None], strict=False):
        yield this.end(), following.start() if following else len(text)


def _boxes(text: str, start: int, end: int) -> Iterator[_Span]:
    """A box that is never closed is an empty one, so that an earlier draft does not pass for the last."""
    depth = opened = 0
    for mark in _BRACES.finditer(text, start, end):
        if mark["box"] and not depth:
            depth, opened = 1, mark.end()
        elif mark["bare"] and not depth:
            yield mark.span("bare")
        elif depth:
            depth += (bool(mark["box"]) or mark[0] == "{") - (mark[0] == "}")
            if not depth:
                yield opened, mark.start()
    if depth:
        yield opened, opened
