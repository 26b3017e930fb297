"""Replies that give one choice or one number."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from panelrun.errors import InputError
from panelrun.study.parsers import wording as w
from panelrun.study.parsers.numerals import numbers_in, without_scale
from panelrun.study.parsers.result import (
    SQL_TYPES,
    Mention,
    Notation,
    Parsed,
    Parser,
    Unparseable,
    conflict,
    excerpt,
    field_reader,
)
from panelrun.study.parsers.schema import ChoiceSpec, NumberSpec, ParseSpec
from panelrun.study.parsers.statements import Kind, given_answer

_DECORATION = "*_`\"'“”‘’ \t\r\n"
_LONGEST_SCALE = 100  # a number that is bounded by no more than this is taken for a rating
_ALSO_WORDS = ("a", "i", "no", "none")  # before another word, these are seldom an option
_NEXT_WORD = w.Wording(
    r" (?!"
    + w.words("or and is isn't was would could might may seems because since as too also to_th(?:is|at)")
    + "|"
    + w.words("it they there he she we you I")
    + r")[\"*]{0,2}(?:(?-i:\p{Ll})|\d)|'[a-z]"
)
_ANSWER_MARK = re.compile(r"(?m)^[ \t*_#>]*+(A)[*_]{0,2}:[*_]{0,2}(.*)")  # as in "Q: … A: …"
_COLUMN_OF_A = re.compile(r"(?i)(?:(?:option|opt|choice|answer)[ _]?)?a")


def undecorated(text: str) -> str:
    """Without emphasis, quotes or a closing full stop."""
    return text.strip().strip(_DECORATION).removesuffix(".").strip(_DECORATION)


class Options:
    """A choice's options, and the places where a text names one."""

    def __init__(self, written: list[str]) -> None:
        self.by_spelling = {undecorated(option).casefold(): option for option in written}
        if len(self.by_spelling) < len(written) or "" in self.by_spelling:
            raise InputError("the options must differ by more than letter case, quotes or emphasis; else use `regex`")
        self._longest_first = sorted(written, key=lambda option: len(undecorated(option)), reverse=True)
        self._pattern = w.Wording("|".join(f"({_whole(w.fold(undecorated(each)))})" for each in self._longest_first))

    def without_captions(self, text: str) -> str:
        """In `C. Not enough information` the words are the option's, and no doubt. Every place stays where it is."""
        return w.CAPTION.forward.sub(
            lambda found: found[0] if found[0].casefold() in self.by_spelling else "X" * len(found[0]), text
        )

    def mentions(self, text: str) -> Iterator[Mention]:
        for found in self._pattern.forward.finditer(text):
            start, end = found.span()
            before, after = text[max(start - 40, 0) : start], text[end : end + 20]
            option = self._longest_first[(found.lastindex or 1) - 1]
            is_midway = found[0] == "A" and w.ANY_WORD.ends(before)  # the article has no capital there
            is_word = found[0].lower() in _ALSO_WORDS and not is_midway and _NEXT_WORD.starts(after)
            is_name = len(found[0]) == 1 and w.NAMES_A_THING.ends(before)
            is_turn = found[0] == "A" and after.startswith(":") and text.startswith(("Q:", "Question:"))
            is_article = found[0] == "a" != option and after[:1] == " " and after[1:2].isupper()
            if not (is_word or is_name or is_turn or is_article):
                yield Mention(start, end, option)


def _whole(option: str) -> str:
    """As a word of its own: not the B of B12, B+, B-side, U.S.B. or 5°B, nor the 1 of 1.5 or -1."""
    word = rf"(?:{w.LETTER}|[\p{{M}}\d])"
    spelt = r"\s+".join(map(regex.escape, option.split()))
    if regex.match(rf"[{w.UNSPACED}]", option):
        return rf"(?:(?<![{w.UNSPACED}])|(?<=答案[是为]|[えは]は)){spelt}(?:(?![{w.UNSPACED}])|(?=的|です|입니다))"
    signed = r"(?<!(?<!\w)[-–])(?<![.,])" if option[0].isdigit() else ""
    return rf"(?<!{word}[-'._]?|[°\\]){signed}{spelt}(?![-'._]?{word}|,\d|[+#%]|-(?!\s\w))"


def choice_parser(spec: ChoiceSpec, declared: ParseSpec) -> Parser:
    options = Options(spec.options)
    known = options.by_spelling
    spelt = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    mention = re.compile(rf"(?<!\w)(?:{spelt})(?!\w)")

    def find(text: str) -> Mention | Unparseable:
        answer = undecorated(text).casefold()
        if answer in known:
            return _alone(text, known[answer])
        if declared.strict:
            named = [known[each] for each in mention.findall(answer)]
        else:
            mentions = list(options.mentions(folded := options.without_captions(w.fold(text))))
            named = [each.value for each in mentions]
            found = given_answer(folded, mentions, "option", last=declared.takes_last_match)
            if isinstance(found, Mention):
                return found
        if len(distinct := list(dict.fromkeys(named))) > 1:
            return conflict(*distinct[:2])
        how = "alone" if declared.strict else "clearly given"
        return Unparseable("no_match", f"{excerpt(text)} is not one of the options {how}")

    def parse(text: str, item: Mapping[str, str]) -> Parsed:
        if value := known.get(undecorated(text).casefold()):
            return {spec.field: value}
        found = find(text)
        is_a = isinstance(found, Mention) and found.value == known.get("a")
        if is_a and not declared.reads_parts and _may_mean_answer(w.fold(text), options, item):
            return Unparseable("no_match", "`A:` may stand for `Answer:`, and the item does not show it to be option A")
        return _as_field(spec.field, found)

    return Parser(parse, {spec.field: "VARCHAR"}, find)


def _may_mean_answer(text: str, options: Options, item: Mapping[str, str]) -> bool:
    """Whether A is named only by an `A:` that opens a line, with other words after it than the item's option A."""
    marks = {mark.start(1): undecorated(mark[2]).casefold() for mark in _ANSWER_MARK.finditer(text)}
    if not marks or any(
        each.start not in marks and each.value == options.by_spelling["a"] for each in options.mentions(text)
    ):
        return False
    own = {undecorated(w.fold(str(item[column]))).casefold() for column in item if _COLUMN_OF_A.fullmatch(column)}
    return own.isdisjoint(marks.values())


def number_parser(spec: NumberSpec, declared: ParseSpec) -> Parser:
    notation = Notation.of(declared)
    read, read_plain = field_reader(spec.field, spec, notation), field_reader(spec.field, spec, Notation())
    kind: Kind = "quantity" if spec.min is None or spec.max is None or spec.max > _LONGEST_SCALE else "rating"

    def find(text: str) -> Mention | Unparseable:
        value = read(undecorated(text))
        if not isinstance(value, Unparseable):
            return _alone(text, value)
        if declared.strict:
            return value
        if isinstance(folded := without_scale(w.fold(text), spec), Unparseable):
            return folded
        mentions = list(numbers_in(folded, spec, notation, read_plain))
        found = given_answer(folded, mentions, kind, last=declared.takes_last_match)
        if isinstance(found, Unparseable):
            return value if found.reason == "no_match" else found
        return found.value if isinstance(found.value, Unparseable) else found

    def parse(text: str, _item: Mapping[str, str]) -> Parsed:
        value = read(undecorated(text))
        return _as_field(spec.field, find(text)) if isinstance(value, Unparseable) else {spec.field: value}

    return Parser(parse, {spec.field: SQL_TYPES[spec.type]}, find)


def _alone(text: str, value: Any) -> Mention:
    folded = w.fold(text)
    start = len(folded) - len(folded.lstrip(_DECORATION))
    return Mention(start, start + len(undecorated(folded)), value)


def _as_field(name: str, found: Mention | Unparseable) -> Parsed:
    return found if isinstance(found, Unparseable) else {name: found.value}
