"""The code in a reply: in Markdown's fences, or else the whole reply."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from panelrun.study.parsers.patterns import TIMED_OUT, compile_pattern, within_limit
from panelrun.study.parsers.result import Parsed, Parser, Unparseable
from panelrun.study.parsers.schema import CodeSpec, ParseSpec

_OPENING = re.compile(r"([ \t]*+)(`{3,}+(?!.*`)|~{3,}+)[ \t]*+([^\s:{]*)")
_OPENS_AFTER_PROSE = re.compile(r"([^`]*+)(?<=[:.] |.[:.])(```[\w+#-]++\s*+)")
_CLOSES_AFTER_CODE = re.compile(r"([^`]++)```\s*+")
_BLANK_LINES = re.compile(r"(?:[ \t\r]*+\n)*+")
_NOT_CODE = re.compile(r"(?i)\b(?:output|print|result|install|terminal|command)s?\b")
_LONGEST_BODY = 100_000


class _Fence(NamedTuple):
    language: str
    lines: list[str]
    closed: bool
    lead: str  # the line of prose before it


def _fences(lines: list[str]) -> Iterator[_Fence]:
    """Every fence is followed to its end, whatever its language, so that prose between two is never taken for code."""
    remaining, lead = iter(lines), ""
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
            yield _Fence(language.lower(), body, closed, lead)
            lead = ""
        elif line.strip():
            lead = line


def code_parser(spec: CodeSpec, declared: ParseSpec) -> Parser:
    is_strict, first = declared.strict, -1 if declared.takes_last_match else 0
    languages = {language.lower() for language in spec.languages} | ({""} if spec.untagged else set())
    looks_like = compile_pattern(spec.looks_like) if spec.looks_like else None
    how = f"{spec.field}_from"

    def has_code(lines: list[str]) -> bool:
        return looks_like is not None and any(within_limit(looks_like.match, line) for line in lines)

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        lines = re.split(r"\r?\n", text.strip("\r\n"))
        if not is_strict and text.count("```") > text.count("\n```") + text.startswith("```"):
            lines = list(_with_fences_apart(lines))
        fences = list(_fences(lines))
        wanted = [fence for fence in fences if fence.language in languages and "".join(fence.lines).strip()]
        if not is_strict and any(fence.language for fence in wanted):
            wanted = [fence for fence in wanted if fence.language or not _NOT_CODE.search(fence.lead)]
        wanted = wanted[first:]
        if closed := ["\n".join(fence.lines) for fence in wanted if fence.closed]:
            return {spec.field: spec.separator.join(closed), how: "fences"}
        try:
            if wanted and has_code(wanted[0].lines):
                return {spec.field: "\n".join(wanted[0].lines), how: "unclosed_fence"}
            whole = text.strip() if is_strict else _BLANK_LINES.sub("", text, count=1).rstrip()
            if not is_strict and [fence.language for fence in fences] == [""]:  # it closes the prompt's fence
                whole = whole.partition("\n```")[0].rstrip()
            if has_code(whole.lstrip().split("\n")[:1]) or ("python" in languages and _is_function_body(whole)):
                return {spec.field: whole, how: "whole_reply"}
        except TimeoutError:
            return TIMED_OUT
        return Unparseable("no_code", f"no {spec.languages[0]} code among {len(fences)} fenced blocks")

    return Parser(parse, {spec.field: "VARCHAR", how: "VARCHAR"})


def _with_fences_apart(lines: list[str]) -> Iterator[str]:
    """A fence may open at the end of a sentence, and the only one left open may close at the end of its last line."""
    marks = 0
    last = max((at for at, line in enumerate(lines) if "```" in line), default=-1)
    for at, line in enumerate(lines):
        if marks % 2 == 0 and (joined := _OPENS_AFTER_PROSE.fullmatch(line)):
            yield from joined.groups()
            marks += 1
        elif marks % 2 and at == last and (joined := _CLOSES_AFTER_CODE.fullmatch(line)) and joined[1].strip():
            yield from (joined[1], "```")
        else:
            marks += line.lstrip().startswith("```")
            yield line


def _is_function_body(code: str) -> bool:
    """As a model writes when it completes a function that the prompt began."""
    if not code.startswith((" ", "\t")) or len(code) > _LONGEST_BODY:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            (function, *_) = ast.parse(f"def f():\n{code}").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.Return | ast.Yield | ast.Raise) for node in ast.walk(function))
