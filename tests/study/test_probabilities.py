import json
from functools import cache
from math import log

import pytest
from pytest import approx

import panelrun
from panelrun.errors import InputError
from panelrun.providers.wire import Reply, TokenLogprob
from panelrun.readings import Reading
from panelrun.trials.answers import parse_answer, read_answer
from panelrun.trials.trials import number_trials
from tests.study.studies import changed, refusal, study

YES_NO = "{choice: [YES, NO]}"
TEN = "{number: {type: int, min: 1, max: 10}}"
LIKERT = "{choice: [Strongly agree, Strongly disagree, Agree, Disagree]}"
HOOKS = "def parse(text, logprobs):\n    return {'tokens': [each.token for each in logprobs]}"


def source(parse, settings="logprobs: 5"):
    return changed(
        "{regex: '(?P<verdict>AGREE|DISAGREE)'}", f"{parse}\n    truncated: parse", "temperature: 1", settings
    )


@cache
def trials(parse, settings):
    return number_trials(study(source(parse, settings), {"hooks.py": HOOKS}))["ask"]


def read(parse, *places, finish="complete", settings="logprobs: 5", **reply):
    """At each place a token, or the listed tokens with the written one first."""
    tops = [place if isinstance(place, dict) else {place: 1.0} for place in places]
    pairs = [[(token, log(p)) for token, p in top.items()] for top in tops]
    tokens = tuple(TokenLogprob(*top[0], tuple(sorted(top, key=lambda pair: -pair[1]))) for top in pairs)
    reply = {"text": "".join(each.token for each in tokens), "logprobs": tokens} | reply
    answer, _ = read_answer(trials(parse, settings).stage, Reply(finish, **reply), "small")
    reading = Reading("ask", 0, 0, 0, "small", 1, "not_sent")
    parse_answer(reading, trials(parse, settings), answer, answer.text, {})
    return reading.fields or f"{reading.status}: {reading.reason}"


def test_spellings_are_summed_and_the_rest_is_outside():
    fields = read(YES_NO, {"Yes": 0.5, " yes": 0.1, "NO": 0.15, "**No": 0.05, "Not": 0.15}, finish="truncated")
    assert fields == {
        "choice": "YES",
        "prob_yes": approx(0.75),
        "prob_no": approx(0.25),
        "prob_outside": approx(0.2),
        "prob_margin": approx(0.75 - 0.6 / 0.85),  # if all that is unlisted meant NO
        "prob_withheld": None,
    }


def test_a_hidden_option_is_bounded_and_a_list_that_hides_too_much_is_withheld():
    assert read(YES_NO, {"Yes": 0.9, "The": 0.04})["prob_no"] == approx(0.02 / 0.92)
    assert read(YES_NO, {"Yes": 0.9, "The": 0.09})["prob_no"] == approx(0.005 / 0.905)
    assert 0 < read(YES_NO, "Yes")["prob_no"] < 1e-6
    assert read(YES_NO, {"Yes": 0.55})["prob_withheld"] == "list_too_short"


DECOY, ANSWER = {"Yes": 0.1, "No": 0.9}, {" Yes": 0.8, " No": 0.2}


@pytest.mark.parametrize(
    ("parse", "places", "reply"),
    [
        (YES_NO, [{"Answer": 0.5, "No": 0.5}, ":", ANSWER, "."], {}),
        (YES_NO, ["Ｓo", ",", " **", ANSWER, "**", ", ", DECOY, " indeed"], {}),
        (YES_NO, ["<think>", DECOY, "</think>", "\n", ANSWER], {}),
        (YES_NO, [DECOY, "</think>", ANSWER, "<|im_end|>"], {"text": "Yes", "reasoning": "Yes"}),
        (YES_NO, [ANSWER, "! ", "\ufffd", "\ufffd"], {"text": "Yes! 😀"}),
        ("{choice: [YES, NO], after: '=>', last: true}", ["=>", DECOY, " =>", ANSWER], {}),
        (YES_NO, [{"Y": 0.8, "N": 0.2}, "ES"], {}),
    ],
)
def test_the_list_is_that_of_the_answers_own_place(parse, places, reply):
    assert read(parse, *places, **reply)["prob_yes"] == approx(0.8)


def test_tokens_that_do_not_spell_the_answer_give_no_figure():
    assert read(YES_NO, {"No": 0.7, "Yes": 0.3}, text="Yes")["prob_withheld"] == "tokens_do_not_fit"
    assert read(YES_NO, {"Yes": 0.7, "No": 0.7})["prob_withheld"] == "tokens_do_not_fit"


def test_options_that_share_a_token_are_followed_or_withheld():
    assert read(TEN, {"1": 0.6, "9": 0.4}, {"0": 0.75, ".": 0.25})["expected_number"] == approx(8.25)
    assert read(TEN, {"1": 0.6, "9": 0.4}, {"": 0.25, "0": 0.75})["prob_10"] == approx(0.45)
    assert read(TEN, {"9": 0.5, "1": 0.1, "10": 0.4})["expected_number"] == approx(8.6)
    assert read(TEN[:-1] + ", one_token: true}", {"2": 0.5, "1": 0.5})["expected_number"] == approx(1.5)
    for places in ([{"9": 0.6, "1": 0.4}], [{"1": 0.6, "9": 0.4}]):
        fields = read(TEN, *places)
        assert (fields["prob_withheld"], fields["expected_number"], fields["prob_9"]) == ("shared_token", None, None)
    fields = read(LIKERT, {"Strongly": 0.5, "Ag": 0.3, "Dis": 0.2}, {" agree": 0.8, " dis": 0.2})
    assert [*fields.values()][1:5] == approx([0.4, 0.1, 0.3, 0.2])
    assert read(LIKERT, {"Agree": 0.5, "Strongly": 0.5})["prob_withheld"] == "shared_token"
    assert read("{choice: [NO, NOT SURE]}", {"Not": 0.3, "No": 0.7}, " sure")["prob_no"] == approx(0.7)


def test_no_score_is_made_of_probabilities_that_some_answers_would_lack():
    scores = "\n    scores: {rating: expected_number}"
    assert "1 and 10 may start with the same token" in refusal(source(TEN + scores))
    assert "-2 and -1 may start" in refusal(source("{number: {type: int, min: -2, max: 2}}" + scores))
    assert "`prob_agree` would be null" in refusal(source(LIKERT + "\n    scores: {agrees: prob_agree}"))
    for parse in (TEN[:-1] + ", one_token: true}", "{number: {type: int, min: 0, max: 9}}"):
        study(source(parse + scores))


def test_a_cut_answer_counts_unless_it_may_have_gone_on():
    cut = {"finish": "truncated", "settings": "seed: 1"}
    assert read(TEN, "7", **cut) == {"number": 7}
    assert read(TEN, "1", **cut) == read("{choice: [A, A+]}", "A", **cut) == "truncated: answer_may_go_on"
    assert read(TEN[:-1] + ", one_token: true}", "1", **cut) == {"number": 1}
    assert read(TEN, {"1": 0.9, "10": 0.1}, finish="truncated")["prob_1"] == approx(0.9)
    assert read("{number: {}}", "A day has 24 hours, and a", **cut) == "truncated: answer_may_go_on"
    assert read(YES_NO, "The", **cut) == "truncated: length"


def test_a_server_that_sends_none_has_failed():
    assert read(YES_NO, "Yes", logprobs=None) == "failed: no_logprobs"


def test_a_python_parser_gets_the_answers_tokens():
    parse = "{python: 'hooks.py:parse'}"
    assert read(parse, "<think>", "No", "</think>", "Y", "es") == {"tokens": ["Y", "es"]}
    with pytest.raises(InputError, match="takes `logprobs`, but the stage has none"):
        study(source(parse, "seed: 1"), {"hooks.py": HOOKS}).load_hooks()


def test_columns_need_a_scale_and_names_of_their_own():
    assert "a number needs a scale" in refusal(source("{number: {min: 0, max: 1}}"))
    assert "a column 'prob_no'" in refusal(source(YES_NO + "\n    scores: {prob_no: '1'}"))
    names = [list(read(parse, "B"))[1:3] for parse in ("{choice: [A+, B]}", "{choice: [Outside, B]}")]
    assert names == [["prob_a_plus", "prob_b"], ["prob_option_1", "prob_option_2"]]


def test_probabilities_of_shuffled_options_map_back():
    items = 'id,text\na,"[""x"", ""y"", ""z""]"\nb,"[""x"", ""y""]"\n'
    stage = study(source("{choice: [A, B, C]}\n    shuffle: {options: text}"), {"items.csv": items}).stages["ask"]
    tokens = (TokenLogprob("A", log(0.5), (("A", log(0.5)), ("B", log(0.3)), ("C", log(0.2)))),)
    for row, expected in enumerate([(0.5, 0.3, 0.2), (0.625, 0.375)]):
        for sample in range(1, 9):
            shown = stage.shown(stage.bank.row(row), "small", 0, [sample])
            fields = stage.mapped_back(stage.parse("A", shown, tokens), shown)
            by_place = [fields[f"prob_{'abc'['xyz'.index(option)]}"] for option in json.loads(shown["text"])]
            assert by_place == approx(expected) and fields["prob_outside"] == approx(0.2 * row)


def test_live_and_imported_probabilities_reach_the_table_and_verify(lab):
    top = [{"token": "4", "logprob": log(0.75)}, {"token": "2", "logprob": log(0.25)}]
    rows = [
        {"item_id": 1, "model": "m", "text": "4", "lp": {"content": [top[0] | {"top_logprobs": top}]}},
        {"item_id": 2, "model": "m", "text": "4", "lp": None},
    ]
    (lab.folder / "old.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stages = {
        "old": {
            "import": {"file": "old.jsonl", "columns": {"logprobs": "lp"}},
            "parse": {"number": {"type": "int", "min": 1, "max": 5}},
        },
        "ask": {
            "items": "items.csv",
            "prompt": {"user": "{{ item.text }}"},
            "settings": {"max_tokens": 1, "logprobs": 5},
            "truncated": "parse",
            "parse": {"choice": ["YES", "NO"]},
            "scores": {"odds": "ln(prob_yes / prob_no)"},
        },
    }
    file = lab.study(
        lab.simulator(),
        stages=stages,
        estimates={"odds": {"method": "mean", "table": "ask", "value": "odds"}},
        simulate={"stages": {"ask": {"outcomes": {"choice": {"choices": {"YES": 0.7, "NO": 0.3}}}}}},
    )
    panelrun.register(file)
    results = panelrun.run(file, lab.out, simulate=True).results
    assert results.estimates["odds"].rows[0]["estimate"] == approx(log(0.7 / 0.3), abs=1e-3)
    old = lab.rows("old")
    assert (old[0]["expected_number"], old[1]["reason"]) == (approx(3.5), "no_logprobs")
    assert panelrun.verify(lab.out).finished


def test_a_list_that_hides_too_much_counts_against_the_floor(tmp_path):
    def row(number, listed):
        top = [{"token": token, "logprob": log(share)} for token, share in listed.items()]
        return {"item_id": number, "model": "m", "text": "Yes", "lp": {"content": [top[0] | {"top_logprobs": top}]}}

    rows = [row(n, {"Yes": 0.55} if n % 2 else {"Yes": 0.9 + n / 1000, "No": 0.05}) for n in range(20)]
    (tmp_path / "old.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stage = {"import": {"file": "old.jsonl", "columns": {"logprobs": "lp"}}, "parse": {"choice": ["YES", "NO"]}}
    written = {
        "format": 1,
        "name": "floor",
        "stages": {"old": stage},
        "estimates": {"yes": {"method": "mean", "table": "old", "value": "prob_yes"}},
        "decisions": {"sure": [{"estimate": "yes", "when": "low > 0.8", "verdict": "SURE"}, {"verdict": "UNSURE"}]},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(written))
    results = panelrun.run(tmp_path / "study.yaml", tmp_path / "run").results
    assert results.decisions["sure"].verdict == "NO_PRIMARY_PARSEABLE_SHARE_BELOW_FLOOR"
