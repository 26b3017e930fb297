import json
from functools import cache

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panelrun.errors import InputError
from panelrun.study.parsers import patterns
from panelrun.study.parsers.result import Unparseable
from tests.study.studies import changed, refusal, study

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def with_parser(parse):
    return changed("{regex: '(?P<verdict>AGREE|DISAGREE)'}", parse)


@cache
def stage(parse, hooks=""):
    return study(with_parser(parse), {"hooks.py": hooks}).stages["ask"]


def read(parse, text, hooks=""):
    result = stage(parse, hooks).parse(text, {"id": "a", "text": "First"})
    return result.reason if isinstance(result, Unparseable) else result


REGEX = r"{regex: '(?P<v>AGREE|DISAGREE)\n(?P<c>\d+)', types: {c: {type: int, max: 100}}}"
GRADE = r"{regex: '\bGRADE: (?P<grade>[CI])\b', search: true}"
LINES = r"{lines: ['(?P<v>AGREE|DISAGREE)', 'CONFIDENCE: (?P<c>.+)'], types: {c: int}}"
CHOICE = "{choice: [AGREE, DISAGREE, strongly agree]}"
NUMBER = "{number: {min: -10, max: 10000000}}"
CODE = "{code: python}"
JSON = "{json: {score: {type: int, min: 0, max: 5}}}"
RUBRIC = "{json: {a: {type: int, max: 5, inside: severity}, b: {type: float, na: true, key: [x, y]}}%s}"
LABELS = "{labels: {names: {loop: [Step repetition, Looping], stop: Premature termination}%s}}"
STRICT_LABELS = LABELS % ""
LOOSE_LABELS = LABELS % ", match: line_start, other_lines: ignore, none_with_labels: ignore"
LOOP = {"loop": True, "stop": False, "labels": "loop", "n_labels": 1}
FENCE = "```"


def code(text, how="fences"):
    return {"code": text, "code_from": how}


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (REGEX, " AGREE\n72\n", {"v": "AGREE", "c": 72}),
        (REGEX, "Well, AGREE\n72", "no_match"),
        (REGEX, "AGREE\n101", "out_of_range"),
        (REGEX, "AGREE\n" + "9" * 5000, "invalid_value"),
        (r"{regex: '(?:(?P<v>A|B)\s*)+(?P<note>!)?'}", "A A", {"v": "A", "note": None}),
        (r"{regex: '(?:(?P<v>A|B)\s*)+(?P<note>!)?'}", "A B", "conflicting_answers"),
        (GRADE, "GRADE: C\nno downgrade: it holds", {"grade": "C"}),
        (GRADE, "GRADE: C, I repeat, GRADE: C", {"grade": "C"}),
        (GRADE, "GRADE: C\nGRADE: I", "conflicting_answers"),
        (GRADE, "**Answer: C**", "no_match"),
        (GRADE, "grade: c", "no_match"),
        (GRADE, "GRADE: \u200bC", "no_match"),
        (LINES, "AGREE \r\n\r\nCONFIDENCE: 72", {"v": "AGREE", "c": 72}),
        (LINES, "Let me think.\nAGREE\nCONFIDENCE: 72", "wrong_line_count"),
        (LINES, "CONFIDENCE: 72\nAGREE", "no_match"),
        (LINES, "AGREE\nCONFIDENCE: 7.5", "invalid_value"),
        (CHOICE, "**Disagree.**", {"choice": "DISAGREE"}),
        (CHOICE, "Strongly agree", {"choice": "strongly agree"}),
        (CHOICE, "I do not agree", "no_match"),
        (CHOICE, "AGREE or DISAGREE", "conflicting_answers"),
        ("{choice: [1, 2, 10]}", "10", {"choice": "10"}),
        (NUMBER, "**−3.5**", {"number": -3.5}),
        (NUMBER, "1,234,567.", {"number": 1234567}),
        (NUMBER, ".5", {"number": 0.5}),
        (NUMBER, "-11", "out_of_range"),
        *((NUMBER, text, "invalid_value") for text in ("1,234", "3,5", "nan", "inf", "1e999", "1_0", "3 or 4", "5%")),
        (CODE, f"Here:\n{FENCE}python\nx = 1\n{FENCE}\nDone.", code("x = 1")),
        (CODE, f"{FENCE}bash\nls\n{FENCE}\nprose\n{FENCE}py\nx\n{FENCE}", code("x")),
        (CODE, f"{FENCE}Python:a.py\nx\n{FENCE}\n{FENCE}\ny\n{FENCE}", code("x\n\n# ---\n\ny")),
        (CODE, f"1. So:\r\n   {FENCE}python\r\n   if x:\r\n       y\r\n   {FENCE}", code("if x:\n    y")),
        (CODE, f"`{FENCE}python\n{FENCE}\nx\n`{FENCE}", code(f"{FENCE}\nx")),
        (CODE, f"{FENCE}python\n'''\n    {FENCE}\n'''\n{FENCE}", code(f"'''\n    {FENCE}\n'''")),
        (CODE, f"Here:\n{FENCE}python\n# a\nimport os", code("# a\nimport os", "unclosed_fence")),
        (CODE, "def f():\n    pass\n", code("def f():\n    pass", "whole_reply")),
        (CODE, f"{FENCE}python\nSorry, I cannot.", "no_code"),
        (CODE, f"{FENCE}js\nimport x\n{FENCE}", "no_code"),
        (JSON, f'Sure {{see below}}:\n{FENCE}json\n{{"why": "a }} b", "score": "4"}}\n{FENCE}', {"score": 4}),
        (JSON, '{"score": 4} so {"score": 4.0}', {"score": 4}),
        (JSON, '{"reason":"bad"}', "missing_field"),
        (JSON, '{"score":null}', "null_field"),
        (JSON, '{"score":9}', "out_of_range"),
        *((JSON, f'{{"score": {value}}}', "invalid_value") for value in ("true", "NaN", "2.5", "[1]", '"N/A"')),
        (JSON, '{"score": 1, "score": 2}', "conflicting_answers"),
        (JSON, '{"score": 1} or rather {"score": 2}', "conflicting_answers"),
        (JSON, '{"score": 1} or rather {"score": 2 3}', "invalid_json"),
        (JSON, '{"a":' * 5000, "invalid_json"),
        (JSON, "4", "no_json"),
        (RUBRIC % "", '{"a": {"severity": 2}, "x": {"y": "N/A"}}', {"a": 2, "b": None}),
        (RUBRIC % "", '{"a": 2, "x": {"y": null}}', {"a": 2, "b": None}),
        (RUBRIC % "", '{"a": 2}', "missing_field"),
        (RUBRIC % ", drop_invalid: true", '{"a": 9, "x": {"y": 1}}', {"a": None, "b": 1.0, "dropped": "a"}),
        (RUBRIC % ", drop_invalid: true", '{"a": 9}', "out_of_range"),
        (STRICT_LABELS, "- **looping**\n2. Step  repetition.", LOOP),
        (STRICT_LABELS, "None.", {"loop": False, "stop": False, "labels": "", "n_labels": 0}),
        (STRICT_LABELS, "Looping\nNONE", "conflicting_answers"),
        (STRICT_LABELS, "Looping: not seen", "unknown_label"),
        (LOOSE_LABELS, "I found:\nLooping (not premature termination)\nNONE", LOOP),
        (LOOSE_LABELS, "Nonetheless, there is looping", "no_labels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_is_read_or_given_its_reason(parse, text, expected):
    assert read(parse, text) == expected


def test_a_pattern_that_never_ends_is_cut_off(monkeypatch):
    monkeypatch.setattr(patterns, "REGEX_SECONDS", 0.02)
    assert read("{regex: '(?P<v>(a|aa)+)+b'}", "a" * 200 + "!b") == "regex_timeout"


@pytest.mark.parametrize("pattern", ["a{1000000000}", "((a{1000}){1000}){1000,}", "(" * 30 + "a" + ")+" * 30])
def test_a_pattern_too_large_to_compile_is_refused(pattern):
    assert "repeats written out" in refusal(with_parser(f"{{regex: '(?P<v>{pattern})'}}"))


def test_repeats_side_by_side_or_with_no_least_count_are_no_burden():
    assert read(r"{regex: '(?P<v>[({]{900}\){900}a{0,1000000000})'}", text := "(" * 900 + ")" * 900) == {"v": text}


def test_a_pause_of_the_machine_is_not_a_timeout():
    pauses = [TimeoutError] * 3  # the clock ran out, but no processor time was used

    def match(text, timeout):
        if pauses:
            raise pauses.pop()
        return text

    assert patterns.within_limit(match, "found") == "found"


FRAGMENTS = st.sampled_from(
    [
        "AGREE",
        "\n",
        "72",
        FENCE,
        "python",
        "import x",
        '{"score":',
        '{"a":',
        "}",
        "[",
        '"',
        "\\ud800",
        "NONE",
        "Looping",
    ]
)
PYTHON_TYPES = {"VARCHAR": str, "BIGINT": int, "DOUBLE": float, "BOOLEAN": bool}


@seeded
@given(st.lists(FRAGMENTS | st.text(max_size=3), max_size=10).map("".join))
def test_any_reply_gives_the_declared_fields_or_a_reason(text):
    for parse in (REGEX, GRADE, LINES, CHOICE, NUMBER, CODE, JSON, RUBRIC % "", STRICT_LABELS, LOOSE_LABELS):
        result, types = stage(parse).parse(text, {}), stage(parse).field_types
        msgspec.json.encode(result)
        if not isinstance(result, Unparseable):
            assert result.keys() == types.keys()
            assert all(value is None or type(value) is PYTHON_TYPES[types[name]] for name, value in result.items())


@seeded
@given(st.floats(-10, 1e7))
def test_a_number_reads_back_exactly(number):
    assert read(NUMBER, repr(number)) == {"number": number}


@seeded
@given(st.integers(0, 5), st.integers(0, 5), st.text("abc .\n}", max_size=8))
def test_two_answers_count_only_when_they_agree(first, second, prose):
    text = prose.join(["", json.dumps({"score": first}), json.dumps({"why": prose, "score": second}), ""])
    assert read(JSON, text) == ({"score": first} if first == second else "conflicting_answers")


@seeded
@given(st.lists(st.tuples(st.sampled_from(["python", "bash", "json"]), st.text("xy=", min_size=1)), max_size=5))
def test_other_fences_never_put_code_out_of_step(blocks):
    text = "".join(f"Prose.\n{FENCE}{language}\n{body}\n{FENCE}\n" for language, body in blocks)
    wanted = [body for language, body in blocks if language == "python"]
    assert read(CODE, text) == (code("\n\n# ---\n\n".join(wanted)) if wanted else "no_code")


HOOKS = """
from __future__ import annotations
from dataclasses import asdict, dataclass
from panelrun.study.parsers.result import Unparseable

@dataclass
class Answer:
    length: int

def length(text, strict=False):
    return asdict(Answer(len(text) + bool(strict)))

def evaluated(text, item):
    return eval(text)
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'same': item['Text'], 'parts': (1, None)}", {"same": "First", "parts": [1, None]}),
        ("None", "no_match"),
        ("Unparseable('too_short')", "too_short"),
        ("1 / 0", "parser_raised"),
        ("__import__('sys').exit()", "parser_raised"),
        *(
            (result, "invalid_parser_result")
            for result in ("3", "{'Status': 1}", "{'x': float('nan')}", "{'x': {1}}", "{1: 2}", "{'x': 1, 'X': 2}")
        ),
    ],
)
def test_whatever_a_python_parser_does_is_a_value(text, expected):
    assert read("{python: 'hooks.py:evaluated'}", text, HOOKS) == expected


def test_a_hook_may_use_dataclasses_and_leave_out_the_item():
    assert read("{python: 'hooks.py:length'}", "abc", HOOKS) == {"length": 3}


def test_a_broken_hook_is_the_studys_fault():
    source = with_parser("{python: 'hooks.py:parse'}")
    assert "hooks.py, line 1: not valid Python" in refusal(source, {"hooks.py": "def parse(:"})
    assert "did you mean 'parser'?" in refusal(source, {"hooks.py": "def parser(text): ..."})
    with pytest.raises(InputError, match=r"15: stages.ask.parse.python: hooks.py, line 2: ModuleNotFoundError"):
        study(source, {"hooks.py": "def parse(text): ...\nimport not_installed_anywhere"}).load_hooks()
    with pytest.raises(InputError, match=r"must take \(text\) or \(text, item\)"):
        study(source, {"hooks.py": "def parse(): ..."}).load_hooks()
