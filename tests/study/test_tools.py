"""Tools: what a study may declare, how each kind of reply is read, and what a simulation makes of them."""

import json
from collections import Counter

import pytest

import panelrun
from panelrun.errors import InputError
from panelrun.providers.cost import cost
from panelrun.providers.wire import Usage
from panelrun.study.load import open_study
from panelrun.study.model import routes_of
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.trials import number_trials
from tests.providers.samples import decoded, reply_body
from tests.study.studies import simulated

REFUND = {
    "name": "refund",
    "description": "Pays money back.",
    "parameters": {
        "type": "object",
        "properties": {
            "amount": {"type": "integer", "minimum": 1},
            "Order-ID": {"type": "string", "pattern": "^(s|(a|a)+$)"},
            "urgent": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "why": {"$ref": "#/$defs/why"},
            "lines": {"type": "array"},
        },
        "required": ["amount", "why"],
        "$defs": {"why": {"enum": ["late", "broken"]}},
    },
}
TOOLS = [REFUND, {"name": "escalate"}]
VALID = '{"amount": 5, "why": "late"}'


def study_of(hooks="", script=None, endpoint=None, model="m", **stage):
    source = {
        "format": 1,
        "name": "x",
        "budget": {"max_usd": 1},
        "endpoints": {"lab": {"base_url": "http://127.0.0.1:1/v1", **(endpoint or {"api": "openai-chat"})}},
        "models": {"m": {"endpoint": "lab", "id": model, "price": {"input": 1, "output": 1}}},
        "settings": {"max_tokens": 99},
        "stages": {"ask": {"items": [{"id": "a"}], "prompt": {"user": "Help."}, "tools": TOOLS, **stage}},
        "simulate": {"stages": {"ask": script or {}}},
    }
    return open_study(json.dumps(source, indent=1).encode(), {"hooks.py": hooks.encode()} if hooks else {})


def reply(*calls, text=None, finish="tool_calls", tokens=(10, 5)):
    body = reply_body("openai-chat", text, finish if calls else "stop", tokens)
    listed = [
        {"id": f"c{at}", "function": {"name": name, "arguments": given}} for at, (name, given) in enumerate(calls)
    ]
    body["choices"][0]["message"]["tool_calls"] = listed
    return decoded("openai-chat", body, had_tools=True)


def collection_of(study):
    return Collection(study, number_trials(study), CallMaker("r", routes_of(study)))


def read(answer, **keys):
    collection = collection_of(study_of(**keys))
    return collection.count(collection.take("m"), answer, 0, "attempt").reading


def test_a_call_becomes_typed_fields():
    arguments = {"amount": 5.0, "Order-ID": "s1", "urgent": False, "why": "late", "lines": [1, "é"], "other": 1}
    fields = read(reply(("refund", json.dumps(arguments)), text="Of course.")).fields
    assert json.loads(fields.pop("tool_calls")) == [{"name": "refund", "arguments": arguments}]
    cells = {"arg_amount": 5, "arg_order_id": "s1", "arg_urgent": False, "arg_why": "late", "arg_lines": '[1,"é"]'}
    assert fields == {"tool": "refund", **cells} and type(fields["arg_amount"]) is int
    stage = study_of().stages["ask"]
    assert [stage.field_types[name] for name in cells] == ["BIGINT", "VARCHAR", "BOOLEAN", "VARCHAR", "VARCHAR"]
    assert stage.choices == {"tool": ["refund", "escalate", "none"], "arg_why": ["late", "broken"]}


TWO = reply(("escalate", ""), ("refund", VALID))
BAD_ARGUMENTS = [
    '{"amount": 5}',
    '{"amount": "5", "why": "late"}',
    '{"amount": 0, "why": "late"}',
    '{"amount": 5, "why": "bored"}',
    '{"amount": 5, "amount": 6, "why": "late"}',
    '{"amount": NaN, "why": "late"}',
    '{"amount": 1e30, "why": "late"}',
    '{"amount": 5, "why": "late", "x": "\\ud83d"}',
    '{"amount": 5, "why": "late", "x": %s}' % ("[" * 5000 + "]" * 5000),
    '{"amount": 5,',
    "[]",
]


@pytest.mark.parametrize(
    ("answer", "keys", "status", "said"),
    [
        (reply(text="No."), {}, "ok", "none"),
        (reply(text="No."), {"parse": {"choice": ["Yes", "No"]}}, "ok", "none"),
        (reply(text="Hm."), {"parse": {"choice": ["Yes", "No"]}}, "unparseable", "no_match"),
        (reply(("escalate", "")), {"parse": {"choice": ["Yes", "No"]}}, "ok", "escalate"),
        (reply(("escalate", "{}"), finish="stop"), {"tool_choice": "escalate"}, "ok", "escalate"),
        (reply(), {}, "empty", "no_text"),
        (reply(text="No."), {"tool_choice": "required"}, "unparseable", "no_tool_call"),
        (TWO, {}, "unparseable", "several_tool_calls"),
        (TWO, {"several_calls": "first"}, "ok", "escalate"),
        (reply(("delete", "{}")), {}, "unparseable", "unknown_tool"),
        (reply(("refund", VALID)), {"tool_choice": "escalate"}, "unparseable", "unknown_tool"),
        (reply(("refund", VALID)), {"tool_choice": "none"}, "unparseable", "unknown_tool"),
        (
            reply(("refund", VALID)),
            {"overrides": [{"when": {"model": "m"}, "tools": TOOLS[1:]}]},
            "unparseable",
            "unknown_tool",
        ),
        (reply(("refund", VALID), finish="length"), {}, "truncated", "length"),
        *((reply(("refund", bad)), {}, "unparseable", "invalid_arguments") for bad in BAD_ARGUMENTS),
        (
            decoded("gemini", reply_body("gemini", "", "MALFORMED_FUNCTION_CALL"), had_tools=True),
            {},
            "unparseable",
            "invalid_tool_call",
        ),
    ],
)
def test_each_kind_of_reply_has_one_reading(answer, keys, status, said):
    reading = read(answer, **keys)
    assert (reading.status, reading.fields["tool"] if reading.fields else reading.reason) == (status, said)


@pytest.mark.slow
def test_a_pattern_has_a_time_limit():
    arguments = json.dumps({"amount": 5, "why": "late", "Order-ID": "a" * 60 + "!"})
    assert read(reply(("refund", arguments))).reason == "regex_timeout"


@pytest.mark.parametrize(
    ("name", "status", "body"),
    [
        ("@ollama", 500, {"error": "error parsing tool call: raw='{'"}),
        ("@llamacpp", 500, {"error": {"code": 500, "message": "Failed to parse input at pos 9: <tool_call>"}}),
    ],
)
def test_a_servers_error_about_the_models_call_is_the_models_answer_and_is_not_retried(name, status, body):
    answer = decoded(name, body, status, had_tools=True)
    assert (read(answer).reason, answer.billed) == ("invalid_tool_call", True)


def with_parameters(**schema):
    return {"tools": [{"name": "f", "parameters": {"type": "object", **schema}}]}


OPENAI, CLAUDE = {"preset": "openai"}, {"preset": "anthropic"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tools": [{"name": "a b"}]}, "letters, digits"),
        ({"tools": [{"name": "none"}]}, "another name"),
        ({"tools": [{"name": "f"}] * 2}, "two tools"),
        (with_parameters(type="string"), "of an object"),
        (with_parameters(properties={"a": {"type": "text"}}), "not a valid JSON Schema"),
        (with_parameters(properties={"a": {"$ref": "#/$defs/b"}}), "a part of this schema"),
        (with_parameters(properties={"a": {"$ref": "other.json"}}), "a part of this schema"),
        (with_parameters(properties={"a": {"pattern": "("}}), "regex|regular expression"),
        (with_parameters(properties={"a": {}, "A": {}}), "one column"),
        ({"tool_choice": "refnd"}, r"tool_choice.*no tool 'refnd'"),
        ({"tools": [], "tool_choice": "required"}, "no tools are offered"),
        ({"truncated": "parse"}, "about to call"),
        ({"factors": {"tool": ["a", "b"]}}, "column 'tool'"),
        ({"parse": {"json": {"arg_why": "text"}}}, "column 'arg_why'"),
        ({"tool_choice": "required", "endpoint": {"preset": "ollama"}}, "would ignore"),
        ({"tool_choice": "refund", "endpoint": {"preset": "llamacpp"}}, "would ignore"),
        ({"tool_choice": "required", "endpoint": CLAUDE, "model": "claude-opus-5-5"}, "cannot be made"),
        ({"endpoint": OPENAI, "model": "gpt-6-luna"}, "openai-responses"),
        (
            {
                "endpoint": CLAUDE,
                "prompt": {"messages": [{"role": role, "content": "x"} for role in ("user", "assistant")]},
            },
            "prefill",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(keys, words):
    with pytest.raises(InputError, match=words):
        study_of(**keys)


def dialogue(returned):
    hooks = f"def step(dialogue):\n    dialogue.tool_calls[0].arguments.clear()\n    return {returned}\n"
    return collection_of(study_of(hooks, protocol="hooks.py:step"))


def test_a_protocol_answers_each_call_and_the_worst_case_covers_what_goes_back():
    collection = dialogue("[call.name for call in dialogue.tool_calls]")
    first = collection.take("m")
    route = collection.study.route("m")
    assert first.reserve >= cost(route, Usage(first.size + 804, 99))
    counted = collection.count(first, reply(("refund", VALID), ("escalate", ""), tokens=(10, 50_000)), 0, "a")
    second = collection.take("m")
    assert counted.reading.tool_calls[0].arguments == json.loads(VALID)
    assert json.loads(bytes(second.request))["messages"][2:] == [
        {"role": "tool", "tool_call_id": "c0", "content": "refund"},
        {"role": "tool", "tool_call_id": "c1", "content": "escalate"},
    ]
    assert second.reserve >= cost(route, Usage(second.size + 804 + 50_000, 99))


@pytest.mark.parametrize("returned", ["'one'", "['one']", "['one', 2]", "['one', ' ']"])
def test_a_protocol_must_give_a_text_for_each_call(returned):
    collection = dialogue(returned)
    assert collection.count(collection.take("m"), TWO, 0, "a").reading.reason == "invalid_protocol_result"


def test_a_simulation_draws_the_tool_and_its_arguments():
    outcomes = {"tool": {"rate": 0.8, "labels": ["refund", "none"]}, "arg_amount": {"mean": 40, "sd": 3}}
    fields = [reading.fields for reading in simulated(study_of(script={"outcomes": outcomes}, samples=300))]
    refunds = [each for each in fields if each["tool"] == "refund"]
    assert len(refunds) / 300 == pytest.approx(0.8, abs=0.07)
    assert sum(each["arg_amount"] for each in refunds) / len(refunds) == pytest.approx(40, abs=1)
    assert {each["arg_why"] for each in refunds} == {"late", "broken"}
    unscripted = Counter(each.fields["tool"] for each in simulated(study_of(samples=30, tool_choice="required")))
    assert unscripted.keys() == {"refund", "escalate"}


@pytest.mark.parametrize(
    ("outcomes", "words"),
    [
        ({"tool": {"choices": {"refnd": 1}}}, "no tool 'refnd'"),
        ({"tol": {"choices": {"refund": 1}}}, "did you mean 'tool'"),
        ({"tool": {"choices": {"refund": 1}}, "arg_why": {"choices": {"bored": 1}}}, "cannot work out a valid call"),
    ],
)
def test_a_simulation_that_does_not_fit_the_tools_is_refused(outcomes, words):
    with pytest.raises(InputError, match=words):
        simulated(study_of(script={"outcomes": outcomes}))


def test_plan_counts_the_definitions_as_input(tmp_path):
    def planned(tools):
        (tmp_path / "study.yaml").write_bytes(study_of(tools=tools).source)
        return panelrun.plan(tmp_path / "study.yaml").forecasts[0].input_tokens

    assert planned([{"name": "f", "description": "Long. " * 2000}]) - planned([]) == pytest.approx(3000, abs=30)
