import pytest

from panelrun.errors import InputError
from panelrun.planning.plan import check_study
from panelrun.providers.wire import Message, Reply
from panelrun.study.model import routes_of
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.trials import number_trials
from tests.study.studies import changed, refusal, simulated, study

VLLM = ("api: openai-chat", "preset: vllm")  # which takes a prefill
SHORT = '{system: Be brief., user: "{{ item.text }}"}'
PARSE = "parse: {regex: '(?P<verdict>AGREE|DISAGREE)'}"
ASKED = '{role: user, content: "{{ item.text }}"}'
SHOT = "{role: user, content: Q}, {role: assistant, content: A}"


def with_messages(messages, *pairs):
    return changed(SHORT, f"{{messages: [{messages}]}}", *VLLM, *pairs)


def said(loaded, model="small", condition=0):
    ask = loaded.stages["ask"]
    return [(message.role, message.content) for message in ask.render(model, condition, ask.items.row(0))]


def first_call(loaded, later=()):
    trials = number_trials(loaded)["ask"]
    return CallMaker("run", routes_of(loaded)).call(trials, trials.first_trial(0), later)


def test_the_short_form_and_messages_make_one_call():
    in_parts = '{role: system, content: [Be, " ", {file: brief.txt}]}, ' + ASKED
    assert first_call(study(with_messages(in_parts), {"brief.txt": "brief."})) == first_call(study(changed(*VLLM)))


def test_overrides_replace_the_system_message_the_last_user_message_or_all():
    overrides = """overrides:
      - {when: {arm: [bare, other]}, prompt: {system: null}}
      - {when: {arm: other}, prompt: {system: New., user: Other}}
      - {when: {model: large}, prompt: {messages: [{role: user, content: Alone}]}}
    factors: {arm: [plain, bare, other]}
    samples"""
    messages = f"{{role: system, content: Old.}}, {SHOT}, {ASKED}, {{role: assistant, content: So}}"
    loaded = study(with_messages(messages, "samples", overrides))
    shot, prefill = [("user", "Q"), ("assistant", "A")], ("assistant", "So")
    assert said(loaded) == [("system", "Old."), *shot, ("user", "First"), prefill]
    assert said(loaded, condition=1) == [*shot, ("user", "First"), prefill]
    assert said(loaded, condition=2) == [("system", "New."), *shot, ("user", "Other"), prefill]
    assert said(loaded, "large", 2) == [("user", "Alone")]


def test_an_empty_prefill_is_left_out_and_any_other_empty_turn_is_an_error():
    assert said(study(with_messages(f'{ASKED}, {{role: assistant, content: ""}}'))) == [("user", "First")]
    with pytest.raises(InputError, match="the assistant message is empty"):
        said(study(with_messages(f'{ASKED}, {{role: assistant, content: ""}}, {ASKED}')))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (with_messages("{role: assistant, content: A}"), "must end with a user message"),
        (with_messages(f"{ASKED}, {{role: system, content: A}}"), "must end with a user message"),
        (with_messages("{role: human, content: A}"), "prompt.messages.0.role"),
        (
            with_messages('{role: user, content: [A, "{{ item.txt }}"]}'),
            "messages.0.content.1: items.csv has no",
        ),
        (with_messages(f'{SHOT}, {{role: user, content: "{{item.text}}"}}'), "with two braces"),
        (changed("system: Be brief.", f"messages: [{ASKED}]"), "`user` cannot stand beside `messages`"),
        (
            with_messages(f"{ASKED}, {{role: system, content: A}}, {ASKED}", "preset: vllm", "api: anthropic"),
            "stages.ask.prompt: model 'large' in stage 'ask': prompt: the anthropic API takes one system message",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_conversation_that_cannot_be_sent_is_refused(source, expected):
    assert expected in refusal(source)


@pytest.mark.parametrize(
    ("prefill", "parse", "field"),
    [
        ("{", "{json: {answer: int}}", "answer"),
        ('Here it is: {"answer":', "{json: {answer: int}}", "answer"),
        ("```python", "{code: python}", "code"),
        ("The answer is", "{choice: [A, B]}", "choice"),
    ],
)
def test_only_json_and_code_are_read_with_their_prefill(prefill, parse, field):
    messages = f"{ASKED}, {{role: assistant, content: '{prefill}'}}"
    for reading in simulated(study(with_messages(messages, PARSE, f"parse: {parse}"))):
        assert field in reading.fields
        assert not reading.text.lstrip().startswith(("{", "`", "The"))


def test_a_prefill_that_a_model_rejects_stops_a_plan_but_not_a_run():
    claude = ("preset: vllm", "api: anthropic", "id: s,", "id: claude-haiku-4-5,")
    source = with_messages(f'{ASKED}, {{role: assistant, content: "{{{{ item.text }}}}"}}', *claude)
    items = "id,text\n" + "".join(f'i{n},"Start{" " * (n == 4321)}"\n' for n in range(5000))
    with pytest.raises(InputError, match=r"for item 'i4321' .* ends in white space"):
        check_study(study(source, {"items.csv": items}))

    later = (
        f'  more: {{from: ask, prompt: {{messages: [{ASKED}, {{role: assistant, content: "{{{{ parent.text }}}}"}}]}}}}'
    )
    loaded = study(changed(*VLLM, *claude, PARSE, "models: [small]") + later)
    collection = Collection(loaded, check_study(loaded).trials, CallMaker("run", routes_of(loaded)))
    collection.count(collection.take("small"), Reply("complete", "Well, "), 0, None)
    assert collection.take("small", ["more"]) is None
    (failed,) = collection.fail_those_without_prompt()
    assert failed.reading.reason == "no_prompt" and "white space" in failed.reading.detail


def test_a_dialogue_goes_on_from_turns_and_a_prefill():
    hooks = """
def step(dialogue):
    return "More." if len(dialogue.replies) < 3 else {"replies": "|".join(dialogue.replies)}
def reply(call):
    return f" turn {call.turn} of {len(call.messages)}"
"""
    source = with_messages(f"{SHOT}, {ASKED}, {{role: assistant, content: So}}", PARSE, "protocol: hooks.py:step")
    loaded = study(source + "simulate: {stages: {ask: {python: hooks.py:reply}}}", {"hooks.py": hooks})
    assert {reading.fields["replies"] for reading in simulated(loaded)} == {" turn 1 of 4| turn 2 of 5| turn 3 of 7"}
    body = bytes(first_call(loaded, [Message("assistant", " yes"), Message("user", "More.")]).request)
    assert b'"First"},{"role":"assistant","content":"So yes"},{"role":"user","content":"More."}]' in body
