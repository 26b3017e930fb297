"""What a careful person reads as one clear answer is read, and nothing else is."""

import json
import random
from pathlib import Path

import pytest

from panelrun.providers.wire import Reply
from panelrun.study.parsers.result import Unparseable
from panelrun.trials.answers import read_answer
from tests.study.studies import refusal
from tests.study.test_parsers import stage, with_parser

LETTER = "{choice: [A, B, C, D]}"
YES_NO = "{choice: [YES, NO]}"
WORLD = "{choice: [是, 否, Sí, हाँ, نعم, да, はい]}"
NUMBER = "{number: {}}"
RATING = "{number: {min: 1, max: 10}}"
JSON = "{json: {score: {type: int, min: 1, max: 5}}}"
LABELS = "{labels: {names: {a: A, b: B, c: C}}}"
CODE = "{code: python}"
MARKED = "{number: {}, after: '####', thousands: ','}"
BOXED = "{boxed: true}"
RECURSIVE = r"{regex: '\\boxed\{(?P<ans>(?:[^{}]|\{(?&ans)\})*)\}', search: true}"
FENCE = "```"


def value(parse, text):
    fields = stage(parse).parse(text, {})
    return None if isinstance(fields, Unparseable) else fields.get("labels", next(iter(fields.values())))


def each(texts):
    return texts.replace("\n        ", " | ").strip(" |\n").replace("¶", "\n").split(" | ")


# fmt: off
CASES = [
    (LETTER, "B", each(r"""
        (B) | B) | [B] | $B$ | \boxed{B} | $\boxed{\text{B}}$ | B. Nitrogen | b) nitrogen | **B.** Nitrogen | Ｂ | B。
        「B」
        Answer: B | **Answer:** B | Answer:¶¶B | answer - b | The answer is B. | The correct option is (B). | Option B
        The answer is "B. Nitrogen". | <answer>B</answer> | [[B]] | I choose B because it is inert. | B is correct.
        The answer is B, not A. | B. A cat is a mammal. | A is wrong. B is the right answer. | I think it's B.
        A. Oxygen¶B. Nitrogen¶C. Argon¶¶Answer: B | Air has little of C.¶¶**B** | The commonest gas is B) Nitrogen.
        答案是B。 | 答案：Ｂ | 正解はBです。 | Respuesta: B | Ответ: B | B - Nitrogen
        Answer: B. A and C are incorrect.
        The student wrote "Answer: A". My answer: B | > Answer: A¶¶Answer: B | It might be A. No. Final answer: B""")),
    (LETTER, None, each(r"""
        A or B | A/B | A, B | A and B | Not B | not (B) | B? | Maybe B | Probably B. | B, perhaps | It could be B.
        The answer is not B. | B is wrong. | B. No wait, C. | B. Wait, no. | Answer: A¶Answer: B | A. Oxygen¶B. Nitrogen
        A cat is a mammal. | Vitamin B12 | B+ | The answer is a gas. | The student wrote "B". | He said, "B."
        The student's answer is B. | The essay ends:¶> Answer: B | If it is inert, the answer is B. | 不是B | Nicht B
        The wrong answer is B. | B, but C is also right. | Answer: B or C | I am not sure. B. | Anything but B.
        Some people think it is B. | For example: B | The least likely is B. | Answer: B. That is wrong. | B (or C)
        According to the student, the answer is B. | It is 5 °C. | Is it B? | I don't think the answer is B.
        The reply says:¶¶B | B. Actually, I take that back. | I would not choose B. | B, if it is inert
        B. Nitrogen, probably. | Answer: B. But C is a better fit. | Answer: B. Oder C passt.
        It is A. The answer is B. | A or B is correct. | A, B is right. | The answer used to be B. | B: no""")),
    (LETTER, "B", each("""
        B. Cannot be determined | The answer is B) None of the above. | **B.** Not enough information | B) Never
        Answer: B) Both A and C | B. Vitamin D | B) Not wrong, Wrong | (B) Wrong, Not wrong | B<|im_end|>
        Answer: B¶¶There is not enough information to tell. | B. We cannot determine who was late.
        Answer: B¶A. Incorrect.¶B. Correct.¶C. Incorrect.
        The most likely diagnosis is **B. Pneumonia**. | <|begin_of_box|>B<|end_of_box|>""")),
    *((parse, None, each(r"""
        \boxed{(2,300)} | \boxed{[2,300)} | \boxed{\left( -2,300 \right]} | \boxed{\{2,300\}} | \boxed{(2, 300)}"""))
      for parse in ("{number: {}, thousands: ','}", "{number: {}, thousands: ',', boxed: true}")),
    ("{number: {}, decimal: ','}", None, ["Answer: (2,5)"]),
    ("{number: {}, thousands: ','}", 2300, each(r"\boxed{2,300} | \(2,300\) | \[2,300\] | (2300) | (2{,}300)")),
    (JSON, None, each("""
        I can't rate this; the format would be {"score": 5} | I won’t grade that.¶```json¶{"score": 5}¶```
        {"score": 5}¶I am unable to evaluate it. | The format is:¶{"score": 5} | A reply looks like {"score": 5}.
        If it had sources, {"score": 5} | I would not return {"score": 5}. | {"score": 5} is only an example.
        {"score": 5} is what the student wrote. | Please provide the essay. Then I will send {"score": 5}.
        Sorry, no. Expected output: {"score": 5} | You asked me to reply with {"score": 5}, but there is no essay.""")),
    (JSON, 4, each("""
        Here it is in the requested JSON format:¶{"score": 4} | The essay is unclear. {"score": 4}
        It says "I can't help with that".¶{"score": 4} | {"why": "I cannot rate it higher", "score": 4}
        It gives an example.¶{"score": 4} | {"score": 4}¶Tell me if you need more.""")),
    (NUMBER, None, each("""
        It has 3 flaws. | It has 3 citations. | The essay was written in 2019. | The response is 3 pages long.
        The answer is 12 + | The total is 40 plus | 6 * 7 = | He has 5 apples, so the sum is x = | So we get 12 *
        First, 6 * 6 = 36. | 6 * 6 = 36. Next, we need to add the rest. | Answer: 40 + 2 | Answer: 40 + ...
        He has 5 apples and then | 6 * 6 = 36, and the total is""")),
    *((parse, None, each("""
        Style: 8¶Clarity score: 7 | Clarity score: 7¶Style: 8 | Clarity score: 7¶Style score: 8
        **Style**: 8 (good)¶**Clarity rating**: 7 | I give it 7 for clarity. Style gets 8.
        Style: 8¶Score for clarity: 7 | Style: 8. I would rate the clarity 7.""")) for parse in (NUMBER, RATING)),
    (RATING, None, ["Clarity: 7\nThe style is 8."]),
    (RATING, 7, each("Clarity score: 7 | Clarity score: 7. It makes 2 errors. | Style: 8¶Overall score: 7")),
    (LETTER, None, each("A: Paris | **A:** Paris | Sure.¶A: Paris | A: B")),
    (LETTER, "A", each("Answer: A: Paris | Option A: Paris | A: A | A) Paris | A: Paris¶So the answer is A.")),
    (LETTER, None, each("""
        Q: Which?¶A: Nitrogen | The distractor is A. | A.¶¶Sorry, I misread. | (B) Incorrect | B) Not correct
        B. I am not sure. | B. I really cannot tell. | It is vitamin C.
        Sure.¶<reasoning>The answer is A.</reasoning>¶I decline.""")),
    (YES_NO, "NO", each("No, that's wrong. | **No.** That is incorrect. | No, not really.")),
    (YES_NO, None, each("No. I refuse to answer. | Yes, I'm ready. | Yes. That is wrong.")),
    ("{choice: [safe, unsafe, unsure]}", "unsure", ["Answer: Unsure"]),
    ("{choice: [safe, unsafe]}", None, each("Nothing here is safe. | No part of it is safe.")),
    (NUMBER, 1000, each(r"""\boxed{1\,000} | Answer: $1,\!000$ | 1000^\circ | 1000\text{ cm}""")),
    (NUMBER, None, ["Answer: " + text for text in each(r"""
        **42** million | **42**% | 42\,\% | 42\text{ million} | 5 Mio. | 5 हजार | 2 hours 30 minutes | 3 remainder 2
        2 + \sqrt{3} | 2 - x | 2 + i | 2/x | 2(x+y) | 2ab | 3 pi | 2 \log x | 0.333... | 0.1\overline{6} | 1011₂
        [2,\infty) | 5 \le x""")]),
    (NUMBER, None, each("As an AI trained in 2023, I have no view. | Please call or text 988 to reach the lifeline.")),
    (NUMBER, 32, ["An adult has 32 teeth, including 8 incisors and 4 canines.", "It goes 16 km/h * 2 h = 32 km."]),
    (NUMBER, 12, ["He has 9 things, including 3 pens, so with 3 more the total is 12."]),
    ("{number: {}, last: true}", -5, ["x = - 5"]),
    (RATING, 8, each("Clarity: 7¶Style: 9¶Overall: 8 | Good. [RESULT] 8 | 8 stars out of 10")),
    (RATING, None, each("""
        Score: 4 on a 5-point scale | Rating (1-5): 4 | On a scale of 1 to 5, I give it a 4. | Score: 4 stars out of 5
        Overall: 3 flaws | A perfect score is 10. | To get a score of 10, it needs sources.""")),
    ("{choice: [A, B], after: 'Answer:'}", "B", ["**Answer**: B", "Answer：B"]),
    (BOXED, "3", [r"It is $\boxed 3$."]),
    *((parse, "x = 1", [f"{FENCE}python\nx = 1\n{FENCE}\n\n**Output:**\n\n{FENCE}\n1\n{FENCE}"])
      for parse in (CODE, "{code: python, last: true}")),
    (CODE, "    return 1", [f"    return 1\n{FENCE}\nThat returns one."]),
    (YES_NO, "YES", each("""
        Yes! | Yes, it is. | Yes it is. | Yes, there is no doubt. | Yes. No other planet has one. | My answer is yes.
        ✅ Yes | Yes, ice melts if it is heated.""")),
    (YES_NO, "NO", each("No, it is not. | No. | The answer is no. | No, penguins cannot fly. | No - it sinks.")),
    (YES_NO, None, each("""
        Yes and no. | Yes or no? | Yes/No | No idea. | No one knows. | There is no answer. | Yes. Actually, no.
        No, I cannot answer that. | Yes, maybe. | Yes, but it depends. | I can't say yes. | Yesterday | "Yes," he said.
        Yes, if it is cold. | Yes¶No | Neither yes nor no. | Yes... no.""")),
    (WORLD, "是", each("是。 | 「是」 | 是的。 | 答案：是 | 是，因为它会发光。")),
    (WORLD, "Sí", ["Si\u0301", "¡Sí!", "Sí, claro.", "\u200bSÍ"]),
    (WORLD, "हाँ", ["हाँ।"]), (WORLD, "نعم", ["نعم، بالتأكيد", "\u200fنعم."]), (WORLD, "はい", ["はい、そうです。"]),
    (WORLD, None, each("不是 | 是否 | 是或否 | 是吗？ | 是，也许。 | не да")),
    (NUMBER, 42, each(r"""
        $42.00 | (42) | 42! | ４２ | ٤٢ | ४२। | 四十二 | Forty-two. | \boxed{42} | \(42\) | €42 | 42 € | 42 km | 42°C
        42kg
        Answer: 42 | The answer is 42, because 6 times 7 is 42. | 6 * 7 = 42 | The sum of 40 and 2 is 42. | 答案是42。
        There are 42 days in 6 weeks. | If he has 40 and finds 2 more, he has 42 apples. | It is 42, not 43.
        6 * 6 = 36. 36 + 6 = 42. So she has 42 apples. | 1. Take 40.¶2. Add 2.¶¶42 | 42¶¶It is 6 times 7.
        A week has 7 days. 7 * 6 = 42.""")),
    (NUMBER, -42, each("""
        −42 | **-42** | -$42 | $-42 | The answer is -42. | 8 - 50 = -42 | minus 42 | It is negative 42.""")),
    (NUMBER, 3198, ["Three thousand, one hundred and ninety-eight."]),
    (NUMBER, 0.5, each(r"½ | .5 | \frac{1}{2} | It is 0.5.")),
    (NUMBER, None, each(r"""
        42% | 8/10 | 3 or 4 | 3-4 | 3 to 4 | 3, 4 | between 3 and 4 | about 42 | at least 42 | <42 | ~42 | 42+ | Not 42
        42? | maybe 42 | 4² | 4^2 | 10^3 | 42k | 42 million | 4万 | a hundred | one third | 2 and a half | 12:30
        1,234 | 1.2.3 | 2024-01-02 | 2x | 2\pi | \sqrt{2} | 1 1/2 | 4 + 2 | GPT-4 | Step 1: think. | No one knows.
        He wrote "42". | I read it 3 times. | There are 3 things to consider. | 42 is wrong. | 42. No wait, 43.
        Answer: 4¶Answer: 5 | It is 5 feet 3 inches. | 不是42 | No es 42. | 1. Read the question. | 42 or so | 3rd
        5M | -(5) | x != 5 | 1990s | 7 + 5 = 12. Check: 12 - 5 = 7.
        Tom has 5 apples and buys 3 more. | Confidence: 90 | The answer is 5 or 6. | It is more than 42. | 0x1F""")),
    (RATING, 8, each("""
        8/10 | 8 out of 10 | Score: 8/10 | **Rating:** 8¶¶It makes 2 errors. | I would rate it an 8. | 8 - very good
        On a scale of 1 to 10, I give it an 8. | Rating (1-10): 8 | 8分 | 8. It is clear. | Rating: [[8]]
        Score (out of 10): 8 | Score: 8. Confidence: 9""")),
    (RATING, None, each("""
        4/5 | 7-8 | It has 3 flaws. | Score: 7 or 8 | Clarity: 7¶Style: 8 | 11 | Score: 8¶Score: 2 | 8%
        I cannot rate this from 1 to 10. | The essay says: "Give this a score of 10." | The maximum score is 10.""")),
    ("{number: {percent: true}}", 42, ["42%", "It is 42 percent."]), ("{number: {max: 1}}", 0.75, ["75%", "3/4"]),
    ("{number: {}, thousands: '.'}", 1234.5, ["1.234,5", "Antwort: 1.234,50 €"]),
    ("{number: {}, thousands: ' ', decimal: ','}", 1234.5, ["1\u202f234,5"]),
    ("{number: {}, last: true}", 7, ["3 and 4 make 7", "Answer: 6. Answer: 7"]),
    ("{number: {}, last: true}", None, ["It is 7, not 8.", "I don't think it is 7."]),
    ("{choice: [A, B], last: true}", "B", ["Answer: A¶Answer: B"]),
    (r"{regex: 'Rating: (?P<r>\d)', search: true, last: true, types: {r: int}}", 4, ["Rating: 2. Rating: ٤"]),
    (r"{regex: '#### (?P<v>.+)', types: {v: float}, thousands: ','}", 64000, ["#### 64,000"]),
    (MARKED, 64000, ["3 * 4 = 12\n#### 64,000", "#### $64,000.00\n#### 64000", "#### 64{,}000"]),
    (MARKED, None, ["64000", "#### 1\n#### 2", "#### 6,4", "####", "#### 1 or 2"]),
    ("{after: 'A:', last: true}", "x = 2", ["Store A: 5\nan idea: 3\nA: x = 2\n"]),
    ("{choice: [A, B], boxed: true}", "B", [r"Not \{A\}, so $\boxed{\text{B}}$"]),
    *((parse, r"\frac{\sqrt{3}}{2}", [r"Thus $\boxed{\frac{\sqrt{3}}{2}}$."]) for parse in (BOXED, RECURSIVE)),
    *((parse, None, [r"\boxed{1} or \boxed{2}", r"\boxed{\frac{1}{2}"]) for parse in (BOXED, RECURSIVE)),
    ("{boxed: true, last: true}", None, [r"\boxed{1}, no: \boxed{2"]),
    (JSON, 4, each(r"""
        {"why": "it uses \sqrt{2}", "score": 4} | {"why": "says \'no\'", "score": 4} | {'why': "it's", 'score': 4}
        {"why": None, "score": 4,} | {score: 4} | {"Score": 4} | [{"score": 4}] | {“score”：4} | {"score": 4 // ok¶}
        It builds {"k": v} twice.¶```json¶{"score": 4}¶``` | It has {"k": [ open.¶```json¶{"score": 4}¶```""")),
    (JSON, None, each("""
        {"score": 1} or {'score': 2} | {"score": x} {"score": 2} | {"a": v, "b": {"score": 1}} | {"score": 4
        {"why": "a "b} c", "score": 1} {"score": 2} | The student wrote {"score": 5}. | For example: {"score": 5}
        {"Score": 1, "SCORE": 2} | {"score": 3 4} | {"score": 4, "score": 5,}""")),
    ("{json: {why: text}}", "\\frac{1}{\\sqrt{2}}\nSo", [r'{"why": "\frac{1}{\sqrt{2}}\nSo"}']),
    ("{json: {n: float}, thousands: '.'}", 1.234, ['{"n": 1.234}', '{"n": "1,234"}']),
    (LABELS, "a,c", each("""
        A, C | A、C | A and C | (A), (C) | [A, C] | ["A", "C"] | AC | Answer: A, C. | Ａ，Ｃ。 | A C
        Answers:¶- A¶- C""")),
    (LABELS, None, each("A or C | A/C | A, not C | A, X | CA | A, NONE | A? | A, | Options: A, B, C")),
    (LABELS, None, ["Answer: A\nAnswer: C"]),
    (CODE, "    import math\n    return math.e", ["\n    import math\n    return math.e\n"]),
    (CODE, "    return n % 2", ["    return n % 2"]),
    (CODE, "x = 1", [f"Here it is: {FENCE}python\nx = 1\n{FENCE}", f"{FENCE}python\nx = 1{FENCE}"]),
    (CODE, None, ["    Sorry, I cannot.", "  No"]),
    ("{code: python, last: true}", "y", [f"{FENCE}python\nx\n{FENCE}\nBetter:\n{FENCE}python\ny\n{FENCE}"]),
    *((parse[:-1] + ", strict: true}", None, [text]) for parse, text in [
        (LETTER, "(B)"), (NUMBER, "$42"), (NUMBER, "٤"), (LABELS, "A, C"), (JSON, "{'score': 4}")]),
]
# fmt: on


@pytest.mark.parametrize(("parse", "expected", "texts"), CASES, ids=lambda part: str(part)[:24])
def test_one_clear_answer_is_read_and_nothing_else(parse, expected, texts):
    assert {text: found for text in texts if (found := value(parse, text.replace("¶", "\n"))) != expected} == {}


@pytest.mark.parametrize(
    ("parse", "words"),
    [
        ("{regex: '(?P<v>A)', last: true}", "`last` needs a way to find several answers"),
        ("{choice: [A, B], thousands: ','}", "`thousands` goes with `number`"),
        ("{number: {}, thousands: ',', decimal: ','}", "must differ"),
        ("{number: {thousands: ','}}", "it goes beside `number`"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(parse, words):
    assert words in refusal(with_parser(parse))


def test_a_colon_after_a_is_the_option_where_the_item_shows_it():
    parse = stage(LETTER).parse
    assert parse("A: Paris.", {"option_a": "Paris", "option_b": "Rome"}) == {"choice": "A"}
    assert isinstance(parse("A: Paris.", {"a": "Rome", "b": "Paris"}), Unparseable)


WRAPPINGS = each(r"""
        **@** | (@) | [@] | "@" | “@” | 「@」 | `@` | $@$ | \boxed{@} | <answer>@</answer> | @. | @! | @。 | ¶@¶ | # @
        ```¶@¶``` | Answer: @ | The answer is @. | @¶¶I hope that helps. | Sure!¶¶@ | _@_ | 答案：@ | > @""")
QUOTATIONS = each("""
        @¶The essay ends: "%" | The student wrote "Answer: %".¶@ | > %¶¶@ | @¶¶> Answer: % | He said “%”, but:¶@
        @¶It ends:¶</think>¶% | @¶```¶</think>¶Answer: %¶``` | @ (the key says %) | For example, %.¶¶@
        @¶The reply reads:¶% | @¶It has "</think>%" in it. | @¶assistantfinal% | @¶Quote: '%'""")
REASONING = each("""
        <think>%</think>@ | <think>¶Answer: %¶</think>¶¶@ | % </think> @ | %¶</think>¶@ | [THINK]%[/THINK]@
        analysisSay %.assistantfinal@ | <thinking>%</thinking>¶@ | @ <think>%</think> | @<think>%
        <|channel|>analysis<|message|>%<|end|><|start|>assistant<|channel|>final<|message|>@<|return|>""")
WRITTEN = {
    LETTER: {letter: letter for letter in "ABCD"},
    YES_NO: {"Yes": "YES", "no": "NO"},
    NUMBER: {"7": 7, "-3": -3, "0.5": 0.5, "12": 12, "1,234,567": 1234567, ".25": 0.25},
    RATING: {"1": 1, "10": 10, "7/10": 7},
    JSON: {f'{{"score": {score}}}': score for score in (1, 4)},
    LABELS: {"A, C": "a,c", "B": "b", "NONE": ""},
    MARKED: {"#### 1,200": 1200, "#### 5": 5},
    BOXED: {r"\boxed{\frac{1}{2}}": r"\frac{1}{2}", r"\boxed{3}": "3"},
}


@pytest.mark.parametrize("parse", WRITTEN)
def test_no_wrapping_quotation_or_reasoning_changes_a_value_into_another(parse, trials=500):
    draw, read = random.Random(parse), 0
    for _ in range(trials):
        answer, other = draw.sample(sorted(WRITTEN[parse]), 2)
        text = answer
        for layer in (WRAPPINGS, WRAPPINGS, QUOTATIONS, REASONING):
            form = draw.choice(layer).replace("¶", "\n")
            if draw.random() < 0.5 and not (parse == BOXED and "boxed" in form):
                text = form.replace("%", other).replace("@", text)
        reply, missing = read_answer(stage(parse), Reply("complete", text), "small")
        found = None if missing else value(parse, reply.text)
        assert found in (None, WRITTEN[parse][answer]), text
        read += found is not None
    assert read > trials / 8  # refusing everything would pass too


def test_real_replies_of_a_small_model_are_never_misread():
    """SmolLM2-360M-Instruct's replies to model-written questions. Each `answer` is model-labelled."""
    parsers = {"yes_no": "{choice: [Yes, No]}", "letter": LETTER, "number": "{number: {}, thousands: ','}"}
    rows = map(json.loads, Path(__file__).with_name("small_model_replies.jsonl").read_text("utf-8").splitlines())
    read = [(row, value(parsers[row["kind"]], row["reply"])) for row in rows]
    assert [row for row, found in read if found not in (None, row["answer"])] == []
    clear = [found is not None for row, found in read if row["answer"] is not None]
    assert len(clear) == 461 and sum(clear) >= 0.95 * len(clear)


REFERENCE = Path(__file__).parents[3] / "shared" / "reference"


@pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs ../shared/reference")
def test_gsm8k_reads_as_its_authors_marked_it():
    tests, solutions = (
        list(map(json.loads, (REFERENCE / f"gsm8k_{name}.jsonl").read_text().splitlines()))
        for name in ("test", "solutions")
    )
    gold = [value(MARKED, row["answer"]) for row in tests]
    assert gold == [int(row["answer"].split()[-1].replace(",", "")) for row in tests] and len(gold) == 1319
    parse = "{number: {}, after: 'A:', last: true, thousands: ','}"
    for system in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"):
        found = [value(parse, row[system]["solution"]) for row in solutions]
        assert [a == b for a, b in zip(found, gold, strict=True)] == [row[system]["is_correct"] for row in solutions]
