"""The vendors' own clients accept the simulator, so that we do not test our misreading against itself."""

import io
import json

import pytest

from panelrun.providers.wire import ToolCall
from panelrun.simulator.config import Batches, Behaviour, FaultRule, Price
from panelrun.simulator.exchange import Completion, Prompt
from tests.providers.samples import SERVERS

KEY = "made-up-key"
MESSAGES = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module", autouse=True)
def import_sdks():
    """They take seconds, which every process that only collects these tests would otherwise spend."""
    global anthropic, genai, ollama, openai
    import anthropic
    import ollama
    import openai
    from google import genai


@pytest.fixture(autouse=True)
def echoing(simulator):
    simulator.configure(
        key=KEY,
        reply="echo",
        input_tokens=100,
        cached_tokens=30,
        output_tokens=5,
        reasoning_tokens=20,
        price=Price(2, 8),
    )


@pytest.fixture(scope="module")
def gpt(shared_simulator):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=shared_simulator.base_url("openai-chat"), **options) as client:
        yield client


@pytest.fixture(scope="module")
def claude(shared_simulator):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=shared_simulator.url, **options) as client:
        yield client


@pytest.fixture(scope="module")
def gemini(shared_simulator):
    options = {"base_url": shared_simulator.url, "api_version": "v1beta", "retry_options": {"attempts": 1}}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as client:
        yield client


@pytest.fixture(scope="module")
def llama(shared_simulator):
    return ollama.Client(shared_simulator.url, headers={"authorization": f"Bearer {KEY}"})


def test_openai_reads_chat_replies(gpt, simulator):
    reply = gpt.chat.completions.create(model="m", messages=MESSAGES)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("héllo", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (100, 30)
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (25, 20)
    cut = gpt.chat.completions.create(model="m", messages=MESSAGES, max_completion_tokens=22)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 22)
    simulator.configure(faults=[FaultRule("refused")], models={"listed": {}})
    assert gpt.chat.completions.create(model="m", messages=MESSAGES).choices[0].message.refusal
    assert "listed" in [listed.id for listed in gpt.models.list()]


def test_openai_reads_responses_replies(gpt, simulator):
    reply = gpt.responses.create(model="m", instructions="Be brief.", input="héllo")
    assert (reply.output_text, reply.status, reply.output[0].type) == ("héllo", "completed", "reasoning")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (100, 25)
    cut = gpt.responses.create(model="m", input=MESSAGES, max_output_tokens=16)
    assert (cut.output_text, cut.incomplete_details.reason) == ("", "max_output_tokens")
    simulator.configure(faults=[FaultRule("refused")])
    assert gpt.responses.create(model="m", input="x").output[-1].content[0].type == "refusal"


def test_anthropic_reads_replies(claude, simulator):
    reply = claude.messages.create(model="m", system="Be brief.", messages=MESSAGES, max_tokens=99)
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert (reply.content[1].text, reply.stop_reason) == ("héllo", "end_turn")
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (70, 30, 25)
    assert claude.messages.create(model="m", messages=MESSAGES, max_tokens=22).stop_reason == "max_tokens"
    simulator.configure(faults=[FaultRule("refused")])
    assert claude.messages.create(model="m", messages=MESSAGES, max_tokens=99).stop_reason == "refusal"


def test_gemini_reads_replies(gemini):
    reply = gemini.models.generate_content(model="m", contents="héllo", config={"system_instruction": "Be brief."})
    usage = reply.usage_metadata
    assert (reply.text, reply.candidates[0].finish_reason, reply.model_version) == ("héllo", "STOP", "m")
    assert (usage.prompt_token_count, usage.candidates_token_count, usage.thoughts_token_count) == (100, 5, 20)
    cut = gemini.models.generate_content(model="m", contents="héllo", config={"max_output_tokens": 22})
    assert cut.candidates[0].finish_reason == "MAX_TOKENS"


def test_ollama_reads_replies(llama):
    reply = llama.chat("m", MESSAGES)
    assert (reply.message.content, reply.done_reason, reply.eval_count) == ("héllo", "stop", 25)
    assert reply.message.thinking
    assert llama.chat("m", MESSAGES, options={"num_predict": 22}).done_reason == "length"


@pytest.mark.parametrize(
    ("fault", "openai_error", "anthropic_error", "gemini_status", "ollama_status"),
    [
        ("bad_request", "BadRequestError", "BadRequestError", "INVALID_ARGUMENT", 400),
        ("bad_key", "AuthenticationError", "AuthenticationError", "INVALID_ARGUMENT", 401),
        ("unknown_model", "NotFoundError", "NotFoundError", "NOT_FOUND", 404),
        ("rate_limited", "RateLimitError", "RateLimitError", "RESOURCE_EXHAUSTED", 429),
        ("overloaded", "InternalServerError", "OverloadedError", "UNAVAILABLE", 503),
    ],
)
def test_each_sdk_recognises_errors(
    simulator, gpt, claude, gemini, llama, fault, openai_error, anthropic_error, gemini_status, ollama_status
):
    simulator.configure(faults=[FaultRule(fault)])
    with pytest.raises(getattr(openai, openai_error)) as raised:
        gpt.chat.completions.create(model="m", messages=MESSAGES)
    assert raised.value.type
    with pytest.raises(getattr(anthropic, anthropic_error)) as raised:
        claude.messages.create(model="m", messages=MESSAGES, max_tokens=99)
    anthropic.types.ErrorResponse.model_validate(raised.value.body)
    with pytest.raises(genai.errors.APIError) as raised:
        gemini.models.generate_content(model="m", contents="x")
    assert raised.value.status == gemini_status
    with pytest.raises(ollama.ResponseError) as raised:
        llama.chat("m", MESSAGES)
    assert raised.value.status_code == ollama_status


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def turn(number):
    return [{"role": "user", "content": f"é{number}"}]


def test_openai_runs_a_batch_at_half_price(gpt, simulator, model):
    simulator.configure(batches=Batches(delay=999, failed_share=0.2, expired_share=0.1))
    url = "/v1/chat/completions"
    rows = [
        {"custom_id": f"é{n}", "method": "POST", "url": url, "body": {"model": model, "messages": turn(n)}}
        for n in range(10)
    ]
    file = gpt.files.create(file=("calls.jsonl", jsonl(rows)), purpose="batch")
    options = {"input_file_id": file.id, "endpoint": url, "completion_window": "24h"}
    batch = gpt.batches.create(**options, metadata={"token": "t"})
    assert gpt.batches.retrieve(batch.id).status == "in_progress"

    simulator.configure(batches=Batches(failed_share=0.2, expired_share=0.1))
    batch = gpt.batches.retrieve(batch.id)
    output, errors = (
        [json.loads(line) for line in gpt.files.content(file_id).text.splitlines()]
        for file_id in (batch.output_file_id, batch.error_file_id)
    )
    assert (batch.status, batch.request_counts.completed, len(output), len(errors)) == ("expired", 7, 7, 3)
    for line in output:
        reply = openai.types.chat.ChatCompletion.model_validate(line["response"]["body"])
        assert reply.choices[0].message.content == line["custom_id"]
    assert simulator.ledger().models[model].billed == 7 * (100 * 2000 + 25 * 8000) // 2

    simulator.configure(batches=Batches(fail=True))
    failed = gpt.batches.retrieve(gpt.batches.create(**options).id)
    assert (failed.status, failed.errors.data[0].code) == ("failed", "token_limit_exceeded")
    assert [listed.metadata for listed in gpt.batches.list(limit=1)][:2] == [None, {"token": "t"}]


def test_anthropic_runs_a_batch(claude, simulator):
    simulator.configure(batches=Batches(failed_share=0.2, expired_share=0.1))
    rows = [{"custom_id": str(n), "params": {"model": "m", "max_tokens": 99, "messages": turn(n)}} for n in range(10)]
    batch = claude.messages.batches.create(requests=rows)
    assert (batch.processing_status, batch.request_counts.processing) == ("in_progress", 10)
    counts = claude.messages.batches.retrieve(batch.id).request_counts
    assert (counts.succeeded, counts.errored, counts.expired) == (7, 2, 1)
    lines = list(claude.messages.batches.results(batch.id))
    assert [line.custom_id for line in lines] != [row["custom_id"] for row in rows]
    assert sorted(line.result.type for line in lines) == ["errored"] * 2 + ["expired"] + ["succeeded"] * 7
    for line in lines:
        anthropic.types.messages.MessageBatchIndividualResponse.model_validate(line.model_dump())
        assert line.result.type != "succeeded" or line.result.message.content[-1].text == f"é{line.custom_id}"


def test_a_batch_whose_connection_dropped_is_found_in_the_listing(claude, simulator):
    before = len(list(claude.messages.batches.list()))
    simulator.configure(batches=Batches(drop_first=1, listing_delay=999, max_requests=1))
    rows = [{"custom_id": name, "params": {"model": "m", "max_tokens": 99, "messages": MESSAGES}} for name in "ab"]
    with pytest.raises(anthropic.BadRequestError, match="1 to 1 requests"):
        claude.messages.batches.create(requests=rows)
    with pytest.raises(anthropic.APIConnectionError):
        claude.messages.batches.create(requests=rows[:1])
    assert list(claude.messages.batches.list()) == []
    simulator.configure(batches=Batches())
    assert len(list(claude.messages.batches.list(limit=1))) == before + 1


def contents(number):
    return [{"role": "user", "parts": [{"text": f"é{number}"}]}]


def test_gemini_runs_an_inline_batch(gemini, simulator):
    simulator.configure(batches=Batches(failed_share=0.25))
    rows = [{"contents": contents(n), "metadata": {"key": f"é{n}"}} for n in range(4)]
    batch = gemini.batches.get(name=gemini.batches.create(model="m", src=rows, config={"display_name": "t"}).name)
    assert (batch.state, batch.display_name) == ("JOB_STATE_SUCCEEDED", "t")
    answered = [line for line in batch.dest.inlined_responses if not line.error]
    assert len(answered) == 3
    assert all(line.response.text == line.metadata["key"] for line in answered)

    simulator.configure(batches=Batches(expired_share=0.25))
    billed = simulator.ledger().billed
    expired = gemini.batches.get(name=gemini.batches.create(model="m", src=rows).name)
    assert (expired.state, expired.dest, simulator.ledger().billed) == ("JOB_STATE_EXPIRED", None, billed)
    assert [listed.name for listed in gemini.batches.list(config={"page_size": 1})][:2] == [expired.name, batch.name]


def test_gemini_runs_a_batch_from_a_file(gemini):
    content = jsonl({"key": f"é{n}", "request": {"contents": contents(n)}} for n in range(4))
    file = gemini.files.upload(file=io.BytesIO(content), config={"mime_type": "application/jsonl"})
    batch = gemini.batches.get(name=gemini.batches.create(model="m", src=file.name).name)
    lines = [json.loads(line) for line in gemini.files.download(file=batch.dest.file_name).splitlines()]
    replies = {line["key"]: genai.types.GenerateContentResponse.model_validate(line["response"]).text for line in lines}
    assert replies == {f"é{n}": f"é{n}" for n in range(4)}


LONG = [{"role": "user", "content": "héllo, at some length"}]


def test_the_sdks_put_streams_together(gpt, claude, gemini, llama):
    text = LONG[0]["content"]
    with gpt.chat.completions.stream(model="m", messages=LONG, stream_options={"include_usage": True}) as stream:
        chat = stream.get_final_completion()
    assert (chat.choices[0].message.content, chat.usage.completion_tokens) == (text, 25)
    with gpt.responses.stream(model="m", input=text) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == text
        assert stream.get_final_response().usage.output_tokens == 25
    with claude.messages.stream(model="m", messages=LONG, max_tokens=64_000) as stream:
        message = stream.get_final_message()
    assert (message.content[0].signature, message.content[1].text) == ("simulated", text)
    assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == ("end_turn", 70, 25)
    chunks = list(gemini.models.generate_content_stream(model="m", contents=text))
    assert ("".join(chunk.text or "" for chunk in chunks), chunks[-1].usage_metadata.thoughts_token_count) == (text, 20)
    chunks = list(llama.chat("m", LONG, stream=True))
    assert ("".join(chunk.message.content for chunk in chunks), chunks[-1].eval_count) == (text, 25)


def test_the_sdks_raise_an_error_that_comes_midway(gpt, claude, gemini, llama, simulator):
    simulator.configure(faults=[FaultRule("error_in_200")])
    for error, stream in [
        (openai.APIError, gpt.chat.completions.create(model="m", messages=LONG, stream=True)),
        (anthropic.APIStatusError, claude.messages.create(model="m", messages=LONG, max_tokens=99, stream=True)),
        (genai.errors.ServerError, gemini.models.generate_content_stream(model="m", contents="héllo")),
        (ollama.ResponseError, llama.chat("m", LONG, stream=True)),
    ]:
        assert next(stream)
        with pytest.raises(error, match="overloaded"):
            list(stream)


def test_the_sdks_put_streamed_tool_calls_together(gpt, claude, gemini, llama, simulator):
    arguments = {"at": ["héllo", 1.5]}

    def serve(api):
        completion = Completion("r", "m", "", "complete", 9, 9, 9, 0, 0, tool_calls=(ToolCall("look", arguments, "c"),))
        server = SERVERS[api]
        body = b"".join(server.events(server.reply(completion, Behaviour()), Prompt("m", [], 99)))
        simulator.configure(faults=[FaultRule("scripted", headers={"content-type": server.stream_type}, body=body)])

    serve("openai-chat")
    with gpt.chat.completions.stream(model="m", messages=MESSAGES) as stream:
        assert (
            json.loads(stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments) == arguments
        )
    serve("openai-responses")
    with gpt.responses.stream(model="m", input="Q") as stream:
        assert json.loads(stream.get_final_response().output[1].arguments) == arguments
    serve("anthropic")
    with claude.messages.stream(model="m", messages=MESSAGES, max_tokens=99) as stream:
        assert stream.get_final_message().content[1].input == arguments
    serve("gemini")
    chunks = gemini.models.generate_content_stream(model="m", contents="Q")
    assert [call.args for chunk in chunks for call in chunk.function_calls or ()] == [arguments]
    serve("ollama")
    chunks = llama.chat("m", MESSAGES, stream=True)
    assert [call.function.arguments for chunk in chunks for call in chunk.message.tool_calls or ()] == [arguments]
