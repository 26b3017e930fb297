"""Parsers that match patterns: a regular expression for a reply or for each line, and Markdown's code fences."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import thread_time
from typing import Any, NamedTuple, TypeVar

import regex

from panelrun.errors import InputError, suggest
from panelrun.study.limits import REGEX_CHARACTERS, REGEX_SECONDS
from panelrun.study.parsers.result import SQL_TYPES, Parsed, Parser, Unparseable, conflict, excerpt, field_reader
from panelrun.study.parsers.schema import CodeSpec, FieldSpec

Found = TypeVar("Found")

TIMED_OUT = Unparseable("regex_timeout", f"the pattern was still matching after {REGEX_SECONDS:g} s of processor time")


_TOKEN = regex.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<repeat>\{(?P<least>[0-9]{1,18})(?:,[0-9]*)?\}|\+)|.", regex.DOTALL
)
_OPENING = re.compile(r"([ \t]*+)(`{3,}+(?!.*`)|~{3,}+)[ \t]*+([^\s:{]*)")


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

    def __init__(self, patterns: Iterable["regex.Pattern[str]"], types: Mapping[str, FieldSpec]) -> None:
        specs = {name: FieldSpec() for pattern in patterns for name in pattern.groupindex}
        for name in types:
            if name not in specs:
                raise InputError(f"`types` names {name!r}, but there is no group (?P<{name}>…); {suggest(name, specs)}")
        specs.update(types)
        self.field_types = {name: SQL_TYPES[spec.type] for name, spec in specs.items()}
        self._readers = {name: field_reader(name, spec) for name, spec in specs.items()}

    def read(self, matches: Iterable["regex.Match[str]"]) -> Parsed:
        """A group that took no part is null; one that caught two different values is a conflict."""
        fields: dict[str, Any] = {}
        for match in matches:
            for name, captures in match.capturesdict().items():
                for capture in captures:
                    value = self._readers[name](capture)
                    if isinstance(value, Unparseable):
                        return value
                    if fields.setdefault(name, value) != value:
                        return conflict(fields[name], value)
        return fields if len(fields) == len(self._readers) else dict.fromkeys(self._readers) | fields


def regex_parser(written: str, types: Mapping[str, FieldSpec], search: bool) -> Parser:
    pattern = compile_pattern(written)
    groups = _Groups([pattern], types)

    def find(text: str, timeout: float) -> list["regex.Match[str]"]:
        if search:
            return list(pattern.finditer(text, timeout=timeout))
        match = pattern.fullmatch(text, timeout=timeout)
        return [match] if match else []

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        try:
            matches = within_limit(find, text.strip())
        except (TimeoutError, MemoryError):
            return TIMED_OUT
        return groups.read(matches) if matches else Unparseable("no_match", "the reply does not match the pattern")

    return Parser(parse, groups.field_types)


def lines_parser(written: list[str], types: Mapping[str, FieldSpec]) -> Parser:
    patterns = [compile_pattern(pattern) for pattern in written]
    groups = _Groups(patterns, types)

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


class _Fence(NamedTuple):
    language: str
    lines: list[str]
    closed: bool


def _fences(lines: list[str]) -> Iterator[_Fence]:
    """Every fence is followed to its end, whatever its language, so that prose between two is never taken for code."""
    remaining = iter(lines)
    for line in remaining:
        if opening := _OPENING.match(line):
            indent, marks, language = opening.groups()
            body, closed = [], False
            for line in remaining:
                bare = line.strip()
                # As in CommonMark, marks indented further are content, such as an example in a docstring.
                is_level = len(line) - len(line.lstrip()) < len(indent) + 4
                if closed := is_level and bare.startswith(marks) and not bare.strip(marks[0]):
                    break
                body.append(line.removeprefix(indent))
            yield _Fence(language.lower(), body, closed)


def code_parser(spec: CodeSpec) -> Parser:
    languages = {language.lower() for language in spec.languages} | ({""} if spec.untagged else set())
    looks_like = compile_pattern(spec.looks_like) if spec.looks_like else None
    how = f"{spec.field}_from"

    def has_code(lines: list[str]) -> bool:
        return looks_like is not None and any(within_limit(looks_like.match, line) for line in lines)

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        lines = re.split(r"\r?\n", text.strip("\r\n"))
        fences = list(_fences(lines))
        wanted = [fence for fence in fences if fence.language in languages and "".join(fence.lines).strip()]
        if closed := ["\n".join(fence.lines) for fence in wanted if fence.closed]:
            return {spec.field: spec.separator.join(closed), how: "fences"}
        try:
            if wanted and has_code(wanted[0].lines):
                return {spec.field: "\n".join(wanted[0].lines), how: "unclosed_fence"}
            if has_code(text.strip().split("\n")[:1]):
                return {spec.field: text.strip(), how: "whole_reply"}
        except TimeoutError:
            return TIMED_OUT
        return Unparseable("no_code", f"no {spec.languages[0]} code among {len(fences)} fenced blocks")

    return Parser(parse, {spec.field: "VARCHAR", how: "VARCHAR"})
