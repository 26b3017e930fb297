"""Which endpoints get which cache fields, where a prompt may be cut, and the simulator's own rules."""

import json
import random
from types import SimpleNamespace

import pytest

from panelrun.providers.caching import cache_rules, with_cuts
from panelrun.providers.cost import cost
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import CacheMarks, Cut, Message, Price, Settings, ToolCall, Usage
from panelrun.simulator.account import Account
from panelrun.simulator.config import SimulatorConfig
from panelrun.simulator.exchange import Request
from panelrun.trials.prompt_text import PromptText
from tests.providers.samples import PNG, SERVERS, route

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.6"
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(
    ("name", "changes", "mark"),
    [
        ("@anthropic", {"model_id": CLAUDE}, "cache_control"),
        ("anthropic", {"model_id": CLAUDE}, "cache_control"),
        ("@bedrock", {"model_id": CLAUDE, "api": "anthropic"}, "cache_control"),
        ("@vertex", {"model_id": CLAUDE, "api": "anthropic"}, "cache_control"),
        ("@openrouter", {"model_id": f"openai/{GPT}"}, "prompt_cache_breakpoint"),
        ("@azure", {"model_id": GPT, "cache": True}, "prompt_cache_breakpoint"),
        ("@anthropic", {"model_id": CLAUDE, "format_1": True, "cache": True}, "cache_control"),
        ("@anthropic", {"model_id": CLAUDE, "format_1": True}, None),
        ("@bedrock", {"model_id": CLAUDE}, None),
        ("@azure", {"model_id": GPT}, None),
        ("@vllm", {"model_id": GPT, "cache": True}, None),
        ("@llamacpp", {"api": "anthropic"}, None),
        ("anthropic", {}, None),
        ("openai-chat", {"model_id": CLAUDE}, None),
        ("openai-chat", {"model_id": GPT}, None),
    ],
)
def test_only_an_endpoint_that_is_known_to_take_a_field_gets_it(name, changes, mark):
    rules = cache_rules(route(name, **changes))
    assert (rules.mark, rules.key) == (mark, "session_id" if name == "@openrouter" else None)


def test_a_write_is_never_billed_as_plain_input_where_breakpoints_are_sent():
    priced = route("anthropic", price=Price(1, 2, cache_read=0.1))
    assert cache_rules(priced).mark and cost(priced, Usage(1000, 0, cache_write=1000)) == 1_250_000


def test_no_cut_changes_the_text_or_leaves_a_blank_block():
    draw, claude = random.Random(0), route("@anthropic", model_id=CLAUDE)
    for _ in range(300):
        texts = ["x" + "".join(draw.choices(["é", "語", " ", "\n", "\n\n", "word"], k=8)) for _ in range(5)]
        messages = [Message("system", texts[0]), Message.of("user", [" " + texts[1], PNG, texts[2]])]
        messages += [Message("assistant", texts[3]), Message("user", texts[4]), Message("assistant", "So")]
        text = PromptText(claude, messages, Settings())
        ends = text.without_blanks(text.boundary(draw.randint(0, len(text.text))) for _ in range(4))
        cut = with_cuts(messages, [text.cut(end) for end in ends])
        assert [Message.of(each.role, each.parts or [each.content]) for each in cut] == messages
        assert all(part == PNG or part.strip() for each in cut for part in each.parts) and cut[-1] == messages[-1]


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses"])
def test_a_tools_result_can_end_a_prefix(api):
    wire = wire_format(route(api, model_id=CLAUDE if api == "anthropic" else GPT))
    messages = [Message("user", "Q"), Message("tool", "R", tool_calls=(ToolCall("look", id="c"),))]
    body = json.loads(wire.encode(messages, Settings(max_tokens=9), CacheMarks((Cut(1, 0, 0, True),))))
    turn = (body.get("messages") or body["input"])[-1]
    (block,) = turn.get("content") or turn["output"]
    assert block.get("text", block.get("content")) == "R" and block.keys() & {
        "cache_control",
        "prompt_cache_breakpoint",
    }


def test_the_simulator_keeps_anthropics_rules(monkeypatch):
    account, clock = Account(SimulatorConfig(latency=2), None), SimpleNamespace(now=0)
    monkeypatch.setattr("panelrun.simulator.caching.time", SimpleNamespace(monotonic=lambda: clock.now))
    long = {"type": "text", "text": "word" * 1997}

    def ask(at, *blocks, model=CLAUDE, **fields):
        """Tokens read and written, or the status."""
        clock.now, body = at, {"model": model, "max_tokens": 9, "messages": [{"role": "user", "content": blocks}]}
        request = Request(
            b"POST", "/v1/messages", "", {b"anthropic-version": b"2023-06-01"}, json.dumps(body | fields).encode()
        )
        response = account.respond(SERVERS["anthropic"], request)
        usage = json.loads(response.body).get("usage")
        return (usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]) if usage else response.status

    assert [ask(at, long | MARK) for at in (0, 1, 2)] == [(0, 2000), (0, 2000), (2000, 0)]
    assert account.ledger().billed == 2000 * (1250 + 1250 + 100) + 3 * 2000
    assert [ask(at, long | MARK) for at in (301, 600, 901)] == [(2000, 0), (2000, 0), (0, 2000)]
    assert ask(910, long) == ask(910, long | MARK, model="claude-haiku-4-5") == (0, 0)
    short = {"type": "text", "text": "word"}
    assert [ask(920, long, *[short] * count, **MARK) for count in (19, 20)] == [(2000, 19), (0, 2020)]
    assert ask(930, *[long | MARK] * 5) == ask(930, long | MARK, {"type": "text", "text": "\n"}) == 400
