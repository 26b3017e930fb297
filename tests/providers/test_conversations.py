"""Attachments, prefills and log-probabilities: what is sent, what is refused, and what comes back."""

import json
import math

import msgspec
import pytest

from panelrun.providers.conversations import without_echo
from panelrun.providers.formats import wire_format
from panelrun.providers.logprobs import read_logprobs
from panelrun.providers.wire import (
    ATTACHMENT_MARK,
    Message,
    Reply,
    Settings,
    TokenLogprob,
    UnsupportedSettingError,
)
from tests.providers.samples import APIS, JPEG, PDF, PNG, QUESTION, WEBP, decoded, encoded, reply_body, route

PREFILLED = [*QUESTION, Message("assistant", "It is")]


def asking(*parts):
    return [Message.of("user", parts)]


@pytest.mark.parametrize("api", APIS)
def test_text_in_parts_is_sent_as_plain_text_and_cannot_pass_for_an_attachment(api):
    wire, settings = wire_format(route(api)), Settings(max_tokens=9)
    assert wire.encode(asking("", "Q", ""), settings) == wire.encode(QUESTION, settings)
    body = wire.encode(asking(f"\0{JPEG.sha256}\0", PNG), settings)
    assert body.split(ATTACHMENT_MARK)[1::2] == [PNG.sha256.encode()]


@pytest.mark.parametrize(
    ("preset", "in_message", "in_body"),
    [
        ("@mistral", {"prefix": True}, {}),
        ("@deepseek", {"prefix": True}, {}),
        ("@groq", {}, {}),
        ("@vllm", {}, {"continue_final_message": True, "add_generation_prompt": False}),
        ("@llamacpp", {}, {"continue_final_message": True, "add_generation_prompt": False, "echo": True}),
    ],
)
def test_a_prefill_is_marked_as_each_server_needs(preset, in_message, in_body):
    expected = encoded(route(preset)) | in_body
    expected["messages"].append({"role": "assistant", "content": "It is", **in_message})
    assert encoded(route(preset), PREFILLED) == expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("@anthropic", {"model_id": "claude-haiku-4-5"}),
        ("@anthropic", {"model_id": "claude-sonnet-4-20250514"}),
        ("@gemini", {"model_id": "gemini-3.5-flash"}),
        ("@openrouter", {"model_id": "anthropic/claude-sonnet-4.5"}),
        ("@deepseek", {"base_url": "https://api.deepseek.com/beta"}),
    ],
)
def test_models_that_continue_a_prefill_are_sent_it(name, changes):
    assert "It is" in json.dumps(encoded(route(name, **changes), PREFILLED))


HAIKU = {"model_id": "claude-haiku-4-5"}


@pytest.mark.parametrize(
    ("name", "changes", "messages", "settings", "words"),
    [
        *((name, {}, PREFILLED, {}, "not known to continue") for name in ("@openai", "openai-responses", "@together")),
        ("openai-chat", {}, PREFILLED, {}, "its `preset`"),
        ("@anthropic", {"model_id": "claude-opus-4-6"}, PREFILLED, {}, "does not continue"),
        ("@gemini", {"model_id": "gemini-3.6-flash"}, PREFILLED, {}, "does not continue"),
        ("@openrouter", {"model_id": "meta-llama/llama-4"}, PREFILLED, {}, "does not continue"),
        ("@deepseek", {"base_url": "https://api.deepseek.com"}, PREFILLED, {}, "/beta"),
        ("@anthropic", HAIKU, [*QUESTION, Message("assistant", "It is ")], {}, "white space"),
        ("@anthropic", HAIKU, PREFILLED, {"extra": {"thinking": {"type": "enabled"}}}, "while it reasons"),
        ("@vllm", {}, PREFILLED, {"json_schema": {}}, "json_schema"),
        ("@vllm", {}, PREFILLED[1:], {}, "must follow a user message"),
        ("@vllm", {}, [*QUESTION, Message("assistant", "")], {}, "empty"),
        ("@ollama", {}, asking(PDF, "Q"), {}, "cannot take application/pdf"),
        ("@openrouter", {}, asking(PDF, "Q"), {}, "cannot take application/pdf"),
        ("@xai", {}, asking(WEBP, "Q"), {}, "cannot take image/webp"),
        ("@deepseek", {"model_id": "deepseek-v4-pro"}, asking(PNG, "Q"), {}, "reads only text"),
        ("@ollama", {}, asking("A:", PNG, "B:", JPEG), {}, "lose its place"),
        ("anthropic", {}, [Message.of("system", [PNG]), *QUESTION], {}, "only a user message"),
        ("anthropic", {}, QUESTION, {"logprobs": 1}, "logprobs: .* cannot carry"),
        ("@groq", {}, QUESTION, {"logprobs": 1}, "logprobs: .* cannot carry"),
        ("@openai", {}, QUESTION, {"logprobs": 21}, "at most 20"),
        ("@openai", {}, QUESTION, {"logprobs": 1, "reasoning": "low"}, "while it reasons"),
        ("@xai", {}, QUESTION, {"logprobs": 9}, "at most 8"),
        ("@xai", {"model_id": "grok-4.20"}, QUESTION, {"logprobs": 1}, "silently ignores"),
    ],
)
def test_what_would_be_rejected_or_changed_is_refused(name, changes, messages, settings, words):
    with pytest.raises(UnsupportedSettingError, match=words):
        encoded(route(name, **changes), messages, **settings)


def test_together_takes_the_number_of_logprobs_in_place_of_the_flag():
    assert encoded(route("@together"), logprobs=5) == encoded(route("@together")) | {"logprobs": 5}


@pytest.mark.parametrize(
    ("prefill", "text", "continuation"),
    [
        ("It is", "It is hot", " hot"),
        ("(", "((a)", "(a)"),
        ("It is", " hot", " hot"),
        (" It is ", "It is hot", "hot"),
        ("<think>\n</think>\n\nIt is", "It is hot", " hot"),
    ],
)
def test_an_echo_of_the_prefill_is_taken_off_once(prefill, text, continuation):
    assert without_echo(Reply("complete", text), prefill).text == continuation


TOKENS = (TokenLogprob("No", -2.0, (("Yes", -0.2), ("No", -2.0))), TokenLogprob(".", 0.0, ((".", 0.0),)))
LISTED = [
    {"token": "No", "logprob": -2, "top_logprobs": [{"token": "No", "logprob": -2}, {"token": "Yes", "logprob": -0.2}]},
    {"token": ".", "logprob": 1e-7, "bytes": [46], "top_logprobs": [{"token": ".", "logprob": 0}]},
]
COLUMNS = {"tokens": ["No", "."], "token_logprobs": [-2, 0], "top_logprobs": [{"No": -2, "Yes": -0.2}, {".": 0}]}
NO, YES, STOP = {"token": "No", "logProbability": -2}, {"token": "Yes", "logProbability": -0.2}, {"token": "."}
CANDIDATES = {"chosenCandidates": [NO, STOP], "topCandidates": [{"candidates": [YES, NO]}, {"candidates": [STOP]}]}


def with_logprobs(api, logprobs):
    body = reply_body(api, "No.")
    if api == "gemini":
        body["candidates"][0]["logprobsResult"] = logprobs
    elif api == "openai-responses":
        body["output"][0]["content"][0]["logprobs"] = logprobs
    else:
        (body if api == "ollama" else body["choices"][0])["logprobs"] = logprobs
    return body


@pytest.mark.parametrize(
    ("api", "logprobs"),
    [
        ("openai-chat", {"content": LISTED, "refusal": None}),
        ("openai-chat", {"content": LISTED, "reasoning_content": LISTED[:1]}),
        ("openai-chat", COLUMNS),
        ("openai-responses", LISTED),
        ("gemini", CANDIDATES),
        ("ollama", LISTED),
    ],
)
def test_every_vendors_logprobs_read_alike_live_or_imported(api, logprobs):
    body = with_logprobs(api, logprobs)
    assert decoded(api, body).logprobs == read_logprobs(body) == read_logprobs(logprobs) == TOKENS
    assert read_logprobs(json.loads(msgspec.json.encode(TOKENS))) == TOKENS


@pytest.mark.parametrize("api", APIS)
def test_a_reply_without_logprobs_has_none(api):
    assert decoded(api, reply_body(api)).logprobs is read_logprobs(reply_body(api)) is None


@pytest.mark.parametrize(
    "senseless",
    [
        [{"token": "a", "logprob": 0.7}],
        [{"token": "a", "logprob": math.nan}],
        [{"token": "a", "logprob": None}],
        [{"token": 3, "logprob": -1}],
        [{"token": "a", "logprob": -1, "top_logprobs": "b"}],
        COLUMNS | {"token_logprobs": [-1]},
        "text",
    ],
)
def test_senseless_logprobs_are_an_error_on_import_and_leave_a_live_reply_whole(senseless):
    with pytest.raises(ValueError, match=r"token|log-probabilit"):
        read_logprobs(senseless)
    reply = decoded("openai-chat", with_logprobs("openai-chat", senseless))
    assert (reply.text, reply.logprobs) == ("No.", None)
