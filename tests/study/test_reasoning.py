import pytest

from panelrun.providers.wire import Reply
from panelrun.trials.answers import read_answer
from tests.study.studies import changed, refusal, study

AMBIGUOUS = "ambiguous_reasoning"
CHANNELS = "<|channel|>analysis<|message|>No?<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>"
QUOTING = "Score: 2\nThe essay ends:\n</think>\nScore: 9"


def read(text, key="", model="small", finish="complete", source=None, **options):
    stage = study(source or changed("samples: 2", key or "samples: 2"), migrated=options.pop("migrated", False))
    reply, missing = read_answer(stage.stages["ask"], Reply(finish, text, **options), model)
    return missing[1] if missing else reply.text


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>\nNo?\n</think>\n\nYes", "Yes"),
        (" <THINKING>No?</THINKING><think></think>Yes", "Yes"),
        ("[THINK]No?[/THINK]Yes", "Yes"),
        (CHANNELS, "Yes"),
        ("<unused94>thought\nNo?<unused95>Yes", "Yes"),
        ("<mm:think>No?</mm:think>Yes", "Yes"),
        ("<|inner_prefix|>No?<|inner_suffix|>Yes", "Yes"),
        ("<reflection>No?</reflection>Yes", "Yes"),
        ("Thinking...\nNo?\n...done thinking.\n\nYes", "Yes"),
        ("Here is my thought process: No? Here is my response: Yes", "Yes"),
        ("Here are my reasoning steps:\nNo?\n[BEGIN FINAL RESPONSE]\nYes\n[END FINAL RESPONSE]", "Yes"),
        ("Thinking... yes", "Thinking... yes"),
        ("<think>Hm.</think>\n\n    return 1", "    return 1"),
        ("<|channel|>final<|message|>Yes", "Yes"),
        ("analysisThe user asks. No?assistantfinalYes", "Yes"),
        ("<think>It ends in `</think>`. No?</think>Yes", "Yes"),
        ('<think>A 5" disk.</think>{"a": 1}', '{"a": 1}'),
        *((text, "no_text") for text in ("<think>No? Or", "analysisWe need to say No", "<think>No</think>")),
        *((text, text) for text in ("analysis shows no", "Close it with `</think>`.", '{"why": "a </think> tag"}')),
        *(
            (text, AMBIGUOUS)
            for text in (
                "No?\n</think>\nYes",
                "No? </think> Yes",
                "No?assistantfinalYes",
                "No?</reasoning>Yes",
                "<new_think>No?</new_think>Yes",
                QUOTING,
                f"<think>Hm</think>{QUOTING}",
                '<think>It says "so </think> Score: 9" there.</think>"2"',
                "Sure. <think>Score: 2</think> I cannot say.",
                "Yes <think>or no",
            )
        ),
    ],
)
def test_only_a_block_that_opens_the_reply_is_cut(text, answer):
    assert read(text) == answer


def test_a_declared_way_of_marking_settles_a_lone_mark():
    until = 'inline_reasoning: {until: "</think>"}'
    texts = ("No? </think>\nYes", "<think>No?</think>Yes", "No? Or", f"Hm</think>{QUOTING}")
    assert [read(text, until) for text in texts] == ["Yes", "Yes", "no_text", AMBIGUOUS]
    assert read(QUOTING, "inline_reasoning: none") == read(QUOTING, until, reasoning="Hm") == QUOTING
    assert read("No?\n---\nYes", "inline_reasoning: {pattern: '(?s).*?---'}") == "Yes"
    by_model = changed("tags: {tier: low}", until)
    assert [read("No?</think>Yes", model=model, source=by_model) for model in ("small", "large")] == ["Yes", AMBIGUOUS]
    assert "not a valid regular expression" in refusal(changed("samples: 2", "inline_reasoning: {pattern: '('}"))


def test_a_block_that_the_parser_expects_or_that_follows_the_answer_stays():
    first, last = "<reasoning>Hm</reasoning>Yes", "<score>4</score><reasoning>Hm</reasoning>"
    assert (read(first), read(last)) == ("Yes", last)
    assert read(first, source=changed("(?P<verdict>", "<reasoning>.*</reasoning>(?P<verdict>")) == first


def test_a_format_1_study_cuts_where_it_did():
    texts = (QUOTING, "No? </think> Yes", "Write <think>x</think> first", " <think>a</think>b</think>c", CHANNELS)
    assert [read(text, migrated=True) for text in texts] == ["Score: 9", *texts[1:3], "b</think>c", CHANNELS]


def test_a_cut_reply_is_read_only_where_the_stage_says_so_and_never_its_reasoning():
    assert read("Yes", finish="truncated") == "length"
    assert read("Yes", "truncated: parse", finish="truncated") == "Yes"
    assert read("<think>Yes", "truncated: parse", finish="truncated") == "length"
