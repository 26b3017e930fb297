"""Parsers that match patterns: a regular expression for a reply, or one for each line."""

from collections.abc import Callable, Iterable, Mapping
from time import thread_time
from typing import Any, TypeVar

import regex

from panelrun.errors import InputError, suggest
from panelrun.study.limits import REGEX_CHARACTERS, REGEX_SECONDS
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
from panelrun.study.parsers.schema import FieldSpec, ParseSpec

Found = TypeVar("Found")

TIMED_OUT = Unparseable("regex_timeout", f"the pattern was still matching after {REGEX_SECONDS:g} s of processor time")


_TOKEN = regex.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<repeat>\{(?P<least>[0-9]{1,18})(?:,[0-9]*)?\}|\+)|.", regex.DOTALL
)


def _written_out(pattern: str) -> int:
    """The library compiles `x{3}` as `xxx` and `x+` as `xx*`, so nested repeats multiply the memory that it takes."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token["repeat"]:
            groups[-1] += last * int(token["least"] or 1)
            last = 0
        elif token[0] == "(":
            groups.append(last := 0)
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    if _written_out(pattern) > REGEX_CHARACTERS:
        raise InputError(f"with its repeats written out, a pattern may have {REGEX_CHARACTERS:,} characters at most")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"not a valid regular expression: {error}") from None


def within_limit(match: Callable[..., Found], text: str) -> Found:
    """Raises TimeoutError past REGEX_SECONDS of processor time.

    The library's timeout goes by the clock, so a busy or suspended machine trips it too. Then we try again.
    """
    try:
        return match(text, timeout=REGEX_SECONDS / 20)
    except TimeoutError:
        allowed = REGEX_SECONDS * 1.2
    while True:
        started = thread_time()
        try:
            return match(text, timeout=allowed)
        except TimeoutError:
            allowed *= 2
        finally:
            if thread_time() - started >= REGEX_SECONDS:
                raise TimeoutError


class _Groups:
    """The named groups of some patterns, as typed fields."""

    def __init__(self, patterns: Iterable["regex.Pattern[str]"], declared: ParseSpec) -> None:
        types, notation, self._is_strict = declared.types, Notation.of(declared), declared.strict
        specs = {name: FieldSpec() for pattern in patterns for name in pattern.groupindex}
        for name in types:
            if name not in specs:
                raise InputError(f"`types` names {name!r}, but there is no group (?P<{name}>…); {suggest(name, specs)}")
        specs.update(types)
        self.field_types = {name: SQL_TYPES[spec.type] for name, spec in specs.items()}
        self._readers = {name: field_reader(name, spec, notation) for name, spec in specs.items()}

    def read(self, matches: Iterable["regex.Match[str]"]) -> Parsed:
        """A group that took no part is null; one that caught two different values is a conflict."""
        fields: dict[str, Any] = {}
        for match in matches:
            for name, captures in match.capturesdict().items():
                for capture in captures if len(captures) < 2 or self._is_strict else _outermost(match, name):
                    value = self._readers[name](capture)
                    if isinstance(value, Unparseable):
                        return value
                    if fields.setdefault(name, value) != value:
                        return conflict(fields[name], value)
        return fields if len(fields) == len(self._readers) else dict.fromkeys(self._readers) | fields


def _outermost(match: "regex.Match[str]", name: str) -> list[str]:
    """A group that recurses catches its own parts too."""
    captures, reach = [], -1
    for start, end in sorted(match.spans(name), key=lambda span: (span[0], -span[1])):
        if end > reach:
            captures.append(match.string[start:end])
            reach = end
    return captures


def regex_parser(written: str, spec: ParseSpec) -> Parser:
    pattern, search, first = compile_pattern(written), spec.search, -1 if spec.takes_last_match else 0
    groups = _Groups([pattern], spec)

    def find(text: str, timeout: float) -> list["regex.Match[str]"]:
        if search:
            return list(pattern.finditer(text, timeout=timeout))[first:]
        match = pattern.fullmatch(text, timeout=timeout)
        return [match] if match else []

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        try:
            matches = within_limit(find, text.strip())
        except (TimeoutError, MemoryError):
            return TIMED_OUT
        return groups.read(matches) if matches else Unparseable("no_match", "the reply does not match the pattern")

    return Parser(parse, groups.field_types)


def lines_parser(written: list[str], spec: ParseSpec) -> Parser:
    patterns = [compile_pattern(pattern) for pattern in written]
    groups = _Groups(patterns, spec)

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        lines = [line for line in map(str.strip, text.splitlines()) if line]
        if len(lines) != len(patterns):
            return Unparseable("wrong_line_count", f"{len(lines)} lines, not {len(patterns)}")
        matches: list[regex.Match[str]] = []
        for pattern, line in zip(patterns, lines, strict=True):
            try:
                match = within_limit(pattern.fullmatch, line)
            except (TimeoutError, MemoryError):
                return TIMED_OUT
            if not match:
                return Unparseable("no_match", f"line {len(matches) + 1} is {excerpt(line)}")
            matches.append(match)
        return groups.read(matches)

    return Parser(parse, groups.field_types)
