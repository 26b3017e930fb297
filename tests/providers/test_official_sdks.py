"""For the same input, our requests equal those of the vendors' own SDKs, as a loopback server receives them."""

import json
import threading
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer

import pydantic
import pytest

from panelrun.providers.batches.apis import batch_api
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import CacheMarks, Cut, Message, NativeTurn, RawPayload, Settings, Tool, ToolCall
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import Completion
from tests.providers.samples import (
    FILES,
    JPEG,
    PDF,
    PNG,
    SERVERS,
    WEBP,
    Script,
    base64_text,
    decoded,
    drive,
    request_bytes,
    route,
)

KEY = "made-up-key"
AUTH_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
TURNS = [{"role": "user", "content": "Q é"}, {"role": "assistant", "content": "A"}, {"role": "user", "content": "R"}]
DIALOGUE = [{"role": "system", "content": "S"}, *TURNS]
SAMPLING = {"temperature": 0.5, "top_p": 0.25}


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.last = (self.path, self.headers, self.rfile.read(int(self.headers["content-length"])))
        body = b'{"id":"i","name":"batches/b","output":[],"message":{"role":"assistant"}}'
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def import_sdks():
    """They take seconds, which every process that only collects these tests would otherwise spend."""
    global anthropic, genai, ollama, openai
    import anthropic
    import ollama
    import openai
    from google import genai


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), Recorder) as recorder:
        recorder.url = f"http://127.0.0.1:{recorder.server_port}"
        threading.Thread(target=recorder.serve_forever, args=(0.01,), daemon=True).start()
        yield recorder
        recorder.shutdown()


@pytest.fixture(scope="module")
def openai_sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)


@pytest.fixture(scope="module")
def anthropic_sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY)


@pytest.fixture(scope="module")
def gemini_sdk(server):
    return genai.Client(api_key=KEY, http_options={"base_url": server.url, "api_version": "v1beta"})


def theirs(server):
    path, headers, body = server.last
    return server.url + path, {name: headers.get(name) for name in AUTH_HEADERS}, json.loads(body)


def comparable(url, headers, body):
    return url, {name: headers.get(name) for name in AUTH_HEADERS}, json.loads(body)


def ours(name, base_url, messages, **settings):
    a_route = route(name, base_url=base_url)
    wire, messages = wire_format(a_route), [each if isinstance(each, Message) else Message(**each) for each in messages]
    return comparable(wire.url, wire.headers(KEY), request_bytes(a_route, messages, **settings))


def test_chat(server, openai_sdk):
    openai_sdk.chat.completions.create(
        model="m-1",
        messages=DIALOGUE,
        max_tokens=9,
        seed=3,
        stop=["X"],
        reasoning_effort="low",
        response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA, "strict": True}},
        extra_body={"top_k": 4},
        **SAMPLING,
    )
    settings = {"seed": 3, "stop": ("X",), "reasoning": "low", "json_schema": SCHEMA, "extra": {"top_k": 4}}
    assert theirs(server) == ours("openai-chat", f"{server.url}/v1", DIALOGUE, max_tokens=9, **settings, **SAMPLING)


def test_chat_at_openai(server, openai_sdk):
    openai_sdk.chat.completions.create(
        model="m-1",
        messages=TURNS,
        max_completion_tokens=9,
        reasoning_effort="none",
        store=False,
        service_tier="default",
    )
    assert theirs(server) == ours("@openai", f"{server.url}/v1", TURNS, max_tokens=9, reasoning="off")


def test_chat_at_azure(server):
    sdk = openai.AzureOpenAI(azure_endpoint=server.url, api_key=KEY, api_version="2024-10-21")
    sdk.chat.completions.create(model="m-1", messages=TURNS, max_completion_tokens=9)
    base_url = f"{server.url}/openai/deployments/m-1?api-version=2024-10-21"
    assert theirs(server) == ours("@azure", base_url, TURNS, max_tokens=9)


@pytest.mark.parametrize(("messages", "their_input"), [(DIALOGUE, TURNS), (DIALOGUE[:2], "Q é")])
def test_responses(server, openai_sdk, messages, their_input):
    openai_sdk.responses.create(
        model="m-1",
        instructions="S",
        input=their_input,
        max_output_tokens=9,
        reasoning={"effort": "high"},
        text={"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA, "strict": True}},
        store=False,
        **SAMPLING,
    )
    settings = {"max_tokens": 9, "reasoning": "high", "json_schema": SCHEMA}
    assert theirs(server) == ours("openai-responses", f"{server.url}/v1", messages, **settings, **SAMPLING)


def test_anthropic(server, anthropic_sdk):
    anthropic_sdk.messages.create(
        model="m-1",
        system="S",
        messages=TURNS,
        max_tokens=9,
        stop_sequences=["X"],
        thinking={"type": "adaptive"},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body=SAMPLING,  # the SDK's own API version has no sampling settings
    )
    settings = {"max_tokens": 9, "stop": ("X",), "reasoning": "low", "json_schema": SCHEMA}
    assert theirs(server) == ours("@anthropic", f"{server.url}/v1", DIALOGUE, **settings, **SAMPLING)
    assert wire_format(route("anthropic")).headers(KEY)["anthropic-version"] == "2023-06-01"


@pytest.mark.parametrize(
    ("reasoning", "thinking"),
    [("low", {"thinking_level": "LOW"}), ("off", {"thinking_budget": 0}), ("hidden", {"include_thoughts": False})],
)
def test_gemini(server, gemini_sdk, reasoning, thinking):
    roles = {"user": "user", "assistant": "model"}
    gemini_sdk.models.generate_content(
        model="m-1",
        contents=[{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in TURNS],
        config={
            "system_instruction": "S",
            "max_output_tokens": 9,
            "seed": 3,
            "stop_sequences": ["X"],
            "thinking_config": thinking,
            "response_mime_type": "application/json",
            "response_json_schema": SCHEMA,
            **SAMPLING,
        },
    )
    settings = {"max_tokens": 9, "seed": 3, "stop": ("X",), "reasoning": reasoning, "json_schema": SCHEMA}
    url, headers, body = theirs(server)
    # The SDK leaves this one object in snake_case. Google reads both; we send the documented camelCase.
    config = body["generationConfig"]
    config["thinkingConfig"] = genai.types.ThinkingConfig(**config["thinkingConfig"]).model_dump(
        mode="json", by_alias=True, exclude_none=True
    )
    assert (url, headers, body) == ours("@gemini", f"{server.url}/v1beta", DIALOGUE, **settings, **SAMPLING)


def test_ollama(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)
    options = {"num_predict": 9, "num_ctx": 8192, "seed": 3, "stop": ["X"], **SAMPLING}
    ollama.Client(host=server.url).chat(model="m-1", messages=DIALOGUE, think=False, format=SCHEMA, options=options)
    url, headers, body = theirs(server)
    assert body.pop("tools") == []
    body |= {"truncate": False, "shift": False}  # the SDK cannot send these
    settings = {"max_tokens": 9, "seed": 3, "stop": ("X",), "reasoning": "off", "json_schema": SCHEMA}
    assert (url, headers, body) == ours("@ollama", server.url, DIALOGUE, **settings, **SAMPLING)


ATTACHED = [Message.of("user", [PNG, "Q é", PDF])]
PREFILL = {"role": "assistant", "content": "It is"}
PNG_URL, PDF_URL = (f"data:{each.media_type};base64,{base64_text(each)}" for each in (PNG, PDF))
PDF_NAME = f"{PDF.sha256[:8]}.pdf"


def typed(shape, value):
    """The SDKs pass on whatever they are given, so it is first held to their declared types."""
    adapter = pydantic.TypeAdapter(shape)
    assert json.loads(adapter.dump_json(adapter.validate_python(value), warnings=False)) == value
    return value


def test_chat_with_attachments_and_logprobs(server, openai_sdk):
    content = [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "text", "text": "Q é"},
        {"type": "file", "file": {"filename": PDF_NAME, "file_data": PDF_URL}},
    ]
    messages = [{"role": "user", "content": typed(list[openai.types.chat.ChatCompletionContentPartParam], content)}]
    openai_sdk.chat.completions.create(model="m-1", messages=messages, logprobs=True, top_logprobs=5)
    assert theirs(server) == ours("openai-chat", f"{server.url}/v1", ATTACHED, logprobs=5)


def test_responses_with_attachments_and_logprobs(server, openai_sdk):
    content = [
        {"type": "input_image", "detail": "auto", "image_url": PNG_URL},
        {"type": "input_text", "text": "Q é"},
        {"type": "input_file", "filename": PDF_NAME, "file_data": PDF_URL},
    ]
    content = typed(openai.types.responses.ResponseInputMessageContentListParam, content)
    include = typed(list[openai.types.responses.ResponseIncludable], ["message.output_text.logprobs"])
    openai_sdk.responses.create(
        model="m-1", input=[{"role": "user", "content": content}], include=include, top_logprobs=5, store=False
    )
    assert theirs(server) == ours("openai-responses", f"{server.url}/v1", ATTACHED, logprobs=5)


def test_anthropic_with_attachments_and_a_prefill(server, anthropic_sdk, tmp_path):
    (tmp_path / "png").write_bytes(FILES["image/png"])
    pdf = {"type": "base64", "media_type": "application/pdf", "data": base64_text(PDF)}
    content = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": tmp_path / "png"}},
        {"type": "text", "text": "Q é"},
        {"type": "document", "source": pdf},
    ]
    anthropic_sdk.messages.create(model="m-1", messages=[{"role": "user", "content": content}, PREFILL], max_tokens=9)
    assert theirs(server) == ours("@anthropic", f"{server.url}/v1", [*ATTACHED, PREFILL], max_tokens=9)


def test_gemini_with_attachments_a_prefill_and_logprobs(server, gemini_sdk):
    png, pdf = (genai.types.Part.from_bytes(data=FILES[e.media_type], mime_type=e.media_type) for e in (PNG, PDF))
    gemini_sdk.models.generate_content(
        model="m-1",
        contents=[genai.types.UserContent([png, "Q é", pdf]), genai.types.ModelContent("It is")],
        config={"response_logprobs": True, "logprobs": 5},
    )
    url, headers, body = theirs(server)
    # The SDK leaves inlineData in snake_case too.
    body["contents"] = json.loads(json.dumps(body["contents"]).replace("mime_type", "mimeType"))
    assert (url, headers, body) == ours("@gemini", f"{server.url}/v1beta", [*ATTACHED, PREFILL], logprobs=5)


def test_ollama_with_images_a_prefill_and_logprobs(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)
    asked = {"role": "user", "content": "Q é", "images": [FILES["image/jpeg"], FILES["image/webp"]]}
    ollama.Client(host=server.url).chat(
        model="m-1", messages=[asked, PREFILL], logprobs=True, top_logprobs=5, options={"num_ctx": 8192}
    )
    url, headers, body = theirs(server)
    body |= {"truncate": False, "shift": False}
    assert body.pop("tools") == []
    messages = [Message.of("user", ["Q é", JPEG, WEBP]), PREFILL]
    assert (url, headers, body) == ours("@ollama", server.url, messages, logprobs=5)


TOOL = Tool(name="look", description="Looks.", parameters=SCHEMA)
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
CALLS = (ToolCall("look", {"a": "é"}, "c1"), ToolCall("look", {"a": "b"}, "c2"))


def after_calls(api):
    """A reply with reasoning and two calls, and our dialogue once both have a result."""
    completion = Completion("r", "m", "So.", "complete", 9, 9, 9, 0, 0, tool_calls=CALLS)
    body = SERVERS[api].reply(completion, Behaviour())
    reply = decoded(api, body, had_tools=True)
    said = Message("assistant", reply.text, tool_calls=reply.tool_calls, native=NativeTurn(reply.native, 9))
    return body, [TURNS[0], said, *(Message("tool", "R", tool_calls=(call,)) for call in reply.tool_calls)]


@pytest.mark.parametrize("choice", ["required", "look"])
def test_tools_and_their_results(server, openai_sdk, anthropic_sdk, gemini_sdk, choice):
    settings, is_named = {"tools": (TOOL,), "tool_choice": choice}, choice == "look"

    body, dialogue = after_calls("openai-chat")
    said = openai.types.chat.ChatCompletion(**body).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "R"} for call in said.tool_calls]
    chosen = {"type": "function", "function": {"name": "look"}} if is_named else choice
    openai_sdk.chat.completions.create(
        model="m-1",
        messages=[TURNS[0], said.model_dump(exclude_none=True), *results],
        tools=typed(
            list[openai.types.chat.ChatCompletionFunctionToolParam], [{"type": "function", "function": FUNCTION}]
        ),
        tool_choice=typed(openai.types.chat.ChatCompletionToolChoiceOptionParam, chosen),
    )
    assert theirs(server) == ours("openai-chat", f"{server.url}/v1", dialogue, **settings)

    body, dialogue = after_calls("openai-responses")
    output = openai.types.responses.Response.construct(**body).output
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "R"} for item in output[2:]]
    openai_sdk.responses.create(
        model="m-1",
        input=[TURNS[0], *output, *results],
        tools=typed(
            list[openai.types.responses.FunctionToolParam], [{"type": "function", **FUNCTION, "strict": False}]
        ),
        tool_choice={"type": "function", "name": "look"} if is_named else choice,
        store=False,
    )
    assert theirs(server) == ours("openai-responses", f"{server.url}/v1", dialogue, **settings)

    body, dialogue = after_calls("anthropic")
    content = anthropic.types.Message.construct(**body).content
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "R"} for block in content[2:]]
    anthropic_sdk.messages.create(
        model="m-1",
        max_tokens=9,
        messages=[TURNS[0], {"role": "assistant", "content": content}, {"role": "user", "content": results}],
        tools=[{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
        tool_choice=typed(
            anthropic.types.ToolChoiceParam, {"type": "tool", "name": "look"} if is_named else {"type": "any"}
        ),
    )
    assert theirs(server) == ours("@anthropic", f"{server.url}/v1", dialogue, max_tokens=9, **settings)

    body, dialogue = after_calls("gemini")
    content = genai.types.Content.model_validate_json(json.dumps(body["candidates"][0]["content"]))
    results = [genai.types.Part.from_function_response(name="look", response={"output": "R"})] * 2
    declared = {"name": "look", "description": "Looks.", "parameters_json_schema": SCHEMA}
    calling = {"mode": "ANY", "allowed_function_names": ["look"] if is_named else None}
    gemini_sdk.models.generate_content(
        model="m-1",
        contents=[genai.types.UserContent("Q é"), content, genai.types.UserContent(results)],
        config={"tools": [{"function_declarations": [declared]}], "tool_config": {"function_calling_config": calling}},
    )
    url, headers, sent = theirs(server)
    assert sent.pop("generationConfig") == {}
    sent = json.loads(json.dumps(sent).replace("parameters_json_schema", "parametersJsonSchema"))
    assert (url, headers, sent) == ours("@gemini", f"{server.url}/v1beta", dialogue, **settings)


def test_tools_and_their_results_at_ollama(server):
    body, dialogue = after_calls("ollama")
    said = ollama.ChatResponse(**body).message
    results = [{"role": "tool", "content": "R", "tool_name": "look"}] * 2
    schema = {key: value for key, value in SCHEMA.items() if key != "additionalProperties"}  # which the SDK drops
    tools = [{"type": "function", "function": FUNCTION | {"parameters": schema}}]
    ollama.Client(host=server.url).chat("m-1", [TURNS[0], said, *results], tools=tools, options={"num_ctx": 8192})
    offered = (Tool(**tools[0]["function"]),)
    sent = theirs(server)[2] | {"truncate": False, "shift": False}
    assert sent == ours("@ollama", server.url, dialogue, tools=offered, tool_choice="auto")[2]


def streamed(name, base_url, **settings):
    wire = wire_format(a_route := route(name, base_url=base_url))
    return comparable(wire.stream_url, wire.headers(KEY), wire.streamed(request_bytes(a_route, **settings)))


def test_requests_that_stream(server, openai_sdk, anthropic_sdk, gemini_sdk, monkeypatch):
    asked = {"model": "m-1", "messages": [{"role": "user", "content": "Q"}], "stream": True}
    openai_sdk.chat.completions.create(**asked, stream_options={"include_usage": True}).close()
    assert theirs(server) == streamed("openai-chat", f"{server.url}/v1")
    openai_sdk.responses.create(model="m-1", input="Q", store=False, stream=True).close()
    assert theirs(server) == streamed("openai-responses", f"{server.url}/v1")
    anthropic_sdk.messages.create(**asked, max_tokens=64_000).close()
    assert theirs(server) == streamed("@anthropic", f"{server.url}/v1", max_tokens=64_000)
    list(gemini_sdk.models.generate_content_stream(model="m-1", contents="Q", config={"max_output_tokens": 9}))
    assert theirs(server) == streamed("@gemini", f"{server.url}/v1beta", max_tokens=9)
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)
    list(ollama.Client(host=server.url).chat(**asked, options={"num_ctx": 8192}))
    url, headers, body = theirs(server)
    assert body.pop("tools") == []
    assert (url, headers, body | {"truncate": False, "shift": False}) == streamed("@ollama", server.url)


def marked(name, base_url, model_id, marks, **changes):
    wire = wire_format(route(name, base_url=base_url, model_id=model_id, **changes))
    body = wire.encode([Message("system", "S"), Message("user", "D\nQ")], Settings(max_tokens=9), marks)
    return comparable(wire.url, wire.headers(KEY), body)


def test_requests_with_cache_breakpoints(server, openai_sdk, anthropic_sdk):
    def blocks(kind, mark):
        return [{"type": kind, "text": "S"} | mark], [{"type": kind, "text": "D\n"} | mark, {"type": kind, "text": "Q"}]

    url, cuts = f"{server.url}/v1", (Cut(0, 0, 0, True), Cut(1, 0, 2, True))
    system, user = blocks("text", {"cache_control": {"type": "ephemeral"}})
    pydantic.TypeAdapter(list[anthropic.types.TextBlockParam]).validate_python([*system, *user], extra="forbid")
    anthropic_sdk.messages.create(
        model="m-1", max_tokens=9, system=system, messages=[{"role": "user", "content": user}]
    )
    assert theirs(server) == marked("@anthropic", url, "m-1", CacheMarks(cuts))

    marks, mark = CacheMarks(cuts, "K", is_explicit=True), {"prompt_cache_breakpoint": {"mode": "explicit"}}
    asked = {"model": "gpt-5.6", "store": False, "service_tier": "default"}
    asked |= {"prompt_cache_key": "K", "prompt_cache_options": {"mode": "explicit"}}
    system, user = blocks("text", mark)
    pydantic.TypeAdapter(openai.types.chat.ChatCompletionContentPartTextParam).validate_python(user[0], extra="forbid")
    turns = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    openai_sdk.chat.completions.create(**asked, messages=turns, max_completion_tokens=9)
    assert theirs(server) == marked("@openai", url, "gpt-5.6", marks)
    system, user = blocks("input_text", mark)
    pydantic.TypeAdapter(openai.types.responses.ResponseInputTextParam).validate_python(user[0], extra="forbid")
    turns = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    openai_sdk.responses.create(**asked, input=turns, max_output_tokens=9)
    assert theirs(server) == marked("@openai", url, "gpt-5.6", marks, api="openai-responses")


def test_we_stream_exactly_where_anthropics_sdk_insists(anthropic_sdk):
    wire, asked = wire_format(route("@anthropic")), {"model": "m-1", "messages": TURNS}
    anthropic_sdk.messages.create(**asked, max_tokens=21_333)
    with pytest.raises(ValueError, match="Streaming is required"):
        anthropic_sdk.messages.create(**asked, max_tokens=21_334)
    assert [wire.streams(cap) for cap in (21_333, 21_334)] == [False, True]


def submitted(api, base_url, *answers):
    script = Script(*answers)
    drive(batch_api(route(api, base_url=base_url), KEY).submit("t", [("a", b'{"model":"m-1"}')]), script)
    return script.requests


def creation(requests):
    return comparable(requests[-1].url, requests[-1].headers, requests[-1].body)


def form(headers, body):
    parts = message_from_bytes(f"content-type: {headers['content-type']}\r\n\r\n".encode() + body).get_payload()
    return [(part["content-disposition"], part.get_payload(decode=True)) for part in parts]


def test_openai_batch(server, openai_sdk):
    requests = submitted("openai-responses", f"{server.url}/v1", {"id": "f"}, {"id": "b"})
    line = b'{"custom_id":"a","method":"POST","url":"/v1/responses","body":{"model":"m-1"}}\n'
    openai_sdk.files.create(file=("t.jsonl", line), purpose="batch")
    assert (server.url + server.last[0], form(*server.last[1:])) == (
        requests[0].url,
        form(requests[0].headers, requests[0].body),
    )
    openai_sdk.batches.create(
        input_file_id="f", endpoint="/v1/responses", completion_window="24h", metadata={"panelrun_submission": "t"}
    )
    assert theirs(server) == creation(requests)


def test_anthropic_batch(server, anthropic_sdk):
    anthropic_sdk.messages.batches.create(requests=[{"custom_id": "t_a", "params": {"model": "m-1"}}])
    assert theirs(server) == creation(submitted("anthropic", f"{server.url}/v1", {"id": "b"}))


def test_gemini_batch(server, gemini_sdk):
    gemini_sdk.batches.create(model="m-1", src="files/f", config={"display_name": "t"})
    started = RawPayload(200, {"x-goog-upload-url": f"{server.url}/u"}, b"")
    requests = submitted(
        "gemini", f"{server.url}/v1beta", started, {"file": {"name": "files/f"}}, {"name": "batches/b"}
    )
    assert theirs(server) == creation(requests)
    assert requests[0].url == f"{server.url}/upload/v1beta/files"
