import json

import pytest

from panelrun.providers.formats import wire_format
from panelrun.providers.presets import PRESETS
from panelrun.providers.rate_limit_headers import announced_limits
from panelrun.providers.wire import Fault, Limits, RawPayload, Reply
from tests.providers.samples import decoded, route


def error(message="Something went wrong.", **fields):
    return {"error": {"message": message, **fields}}


def limit_source(source):
    return error(metadata={"limit_source": source})


def availability(code):
    return error(availability={"code": code})


QUOTA_WORDS = "You exceeded your current quota, please check your plan and billing details."
OPENAI_MONEY_CODES = (
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "usage_limit_exceeded",
    "billing_not_active",
    "insufficient_quota",
)
SIGNALS = {
    "out_of_money": [
        *[("openai", 429, error(code=code)) for code in OPENAI_MONEY_CODES],
        ("openai", 429, error(type="insufficient_quota", code=None)),
        ("anthropic", 400, error("Your credit balance is too low.", type="invalid_request_error")),
        ("anthropic", 400, error("You have reached your specified API usage limits.")),
        ("anthropic", 429, error(details={"error_code": "enforced_spend_limit_reached"})),
        ("anthropic", 429, error(details={"error_code": "contract_spend_limit_reached"})),
        ("anthropic", 402, error(type="billing_error")),
        ("gemini", 402, error(status="RESOURCE_EXHAUSTED")),
        ("gemini", 429, error("Your prepayment credits are depleted.")),
        ("gemini", 429, [error("The project is past its monthly spending cap.")]),
        ("openrouter", 402, error()),
        *[
            ("openrouter", 403, limit_source(f"openrouter_{name}"))
            for name in ("key_limit", "workspace_budget", "guardrail_budget")
        ],
        *[("xai", status, {"code": "x", "error": "The team has used all available credits."}) for status in (403, 429)],
        ("groq", 400, error(code="blocked_api_access")),
        ("vllm", 429, error(type="exceeded_current_quota_error")),
        ("vllm", 429, error("Insufficient balance or no resource package.", code="1113")),
        ("vllm", 400, error(code="Arrearage")),
        *[(preset, 402, b"Payment required") for preset in ("deepseek", "together", "mistral")],
    ],
    "quota": [
        ("gemini", 429, error(QUOTA_WORDS, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}])),
        ("groq", 429, error("Limit reached on tokens per day (TPD). Please try again in 7m1s.")),
        ("openrouter", 429, error("Rate limit exceeded: free-models-per-day")),
        ("azure", 429, error("Please retry after 86400 seconds.")),
    ],
    "throttled": [
        ("openai", 429, error(code="rate_limit_exceeded")),
        ("openai", 429, error(code="slow_down")),
        ("openai", 429, b"<html>Too many</html>"),
        ("anthropic", 429, error(details={"error_code": "ramp_limit_exceeded"})),
        ("gemini", 429, error(QUOTA_WORDS, details=[{"violations": [{"quotaId": "RequestsPerMinute"}]}])),
        ("openrouter", 402, limit_source("openrouter_in_flight_budget")),
        ("openrouter", 429, availability("capacity_exhausted")),
    ],
    "transient": [
        *[("openai", status, b"") for status in (408, 409, 500, 502, 503, 504, 524)],
        ("openai", 503, error(code="server_is_overloaded")),
        ("anthropic", 529, error(type="overloaded_error")),
        ("groq", 498, error()),
        ("openrouter", 503, availability("temporarily_unavailable")),
        ("ollama", 503, {"error": "server busy"}),
    ],
    "bad_request": [
        *[("openai", status, error()) for status in (400, 413, 422)],
        ("openai", 400, error("Reduce max_tokens.", code="context_length_exceeded", param="messages")),
        ("openai", 400, error("Invalid text; stop.", param="messages[0].content")),
        ("openai", 429, error("Request too large for m on tokens per min.")),
        ("anthropic", 400, error("prompt is too long: 9 tokens > 8 maximum")),
        ("anthropic", 400, error("messages.1: thinking blocks must not be empty")),
        ("gemini", 400, error("The input token count (9) exceeds the maximum.", status="INVALID_ARGUMENT")),
        ("vllm", 400, error("max_tokens must be at least 1, got -53.", param="max_tokens")),
        ("llamacpp", 400, error(type="exceed_context_size_error")),
        ("vllm", 400, {"message": "'max_tokens' is too large. This model's maximum context length is 8."}),
        ("vllm", 400, {"message": "[{'msg': 'bad', 'input': 'the temperature must rise'}]"}),
        ("together", 403, error("`inputs` tokens + `max_new_tokens` must be <= 8")),
        ("ollama", 400, {"error": "the input length exceeds the context length"}),
    ],
    "unavailable": [
        *[("openai", status, b"") for status in (301, 302, 307, 308, 404)],
        ("openai", 403, error(code="model_not_found")),
        ("openai", 400, error(param="verbosity")),
        ("openai", 400, error(code="unsupported_value", param="messages[0].role")),
        ("openai", 400, error("Unsupported parameter: 'temperature' is not supported with this model.")),
        ("anthropic", 400, error("temperature: range: 0..1")),
        ("anthropic", 400, error("`top_p` is deprecated for this model.")),
        ("anthropic", 400, error("foo: Extra inputs are not permitted")),
        ("gemini", 400, error("Thinking level is not supported for this model.")),
        ("mistral", 422, {"message": {"detail": [{"loc": ["body", "foo"], "msg": "Extra inputs are not permitted"}]}}),
        ("deepseek", 400, error("Model Not Exist")),
        ("ollama", 400, {"error": '"m-1" does not support thinking'}),
        ("openrouter", 400, error("acme/m is not a valid model ID")),
        ("openrouter", 400, availability("wrong_endpoint")),
        ("openrouter", 403, availability("region_restricted")),
    ],
    "bad_key": [
        ("openai", 401, error()),
        ("openai", 403, error()),
        ("gemini", 400, error(details=[{"reason": "API_KEY_INVALID"}])),
        ("gemini", 400, error(status="FAILED_PRECONDITION")),
        ("anthropic", 400, error(details={"error_code": "organization_on_hold"})),
        ("anthropic", 400, error("This organization has been disabled.")),
        ("groq", 400, error(code="organization_restricted")),
        ("xai", 400, {"error": "Incorrect API key provided."}),
    ],
    "refused": [
        ("azure", 400, error(code="content_filter", param="prompt")),
        *[
            ("openai", 400, error(code=code))
            for code in ("invalid_prompt", "bio_policy", "cyber_policy", "misalignment_policy_violation")
        ],
        ("openrouter", 403, error("acme/m requires moderation. Your input was flagged.")),
        ("openrouter", 403, error(metadata={"reasons": ["violence"], "flagged_input": "…"})),
        ("openrouter", 400, error(metadata={"error_type": "content_policy_violation"})),
        ("openrouter", 403, error(metadata={"error_type": "refusal"})),
    ],
}


@pytest.mark.parametrize(
    ("kind", "preset", "status", "body"), [(kind, *row) for kind in SIGNALS for row in SIGNALS[kind]]
)
def test_each_signal_is_known_with_its_preset_and_behind_a_proxy(kind, preset, status, body):
    for name in (f"@{preset}", PRESETS[preset].api, "openai-chat"):
        answer = decoded(name, body, status)
        assert (answer.finish if isinstance(answer, Reply) else answer.kind) == kind


def test_ambiguous_signals_hold_only_for_their_vendor():
    assert [decoded(name, error(QUOTA_WORDS), 429).kind for name in ("@openai", "openai-chat")] == [
        "out_of_money",
        "throttled",
    ]
    assert [decoded(name, error(), 403).kind for name in ("@together", "openai-chat")] == ["bad_request", "bad_key"]
    waits = [decoded(name, error(), 402, {"retry-after": "2"}).kind for name in ("@openrouter", "@deepseek")]
    assert waits == ["throttled", "out_of_money"]


def test_only_gateway_timeouts_and_prompts_that_azure_read_may_be_billed():
    billed = [status for status in range(300, 600) if decoded("openai-chat", b"", status).billed]
    assert billed == [408, 504, 524]
    assert decoded("@azure", error(code="content_filter"), 400).billed
    assert decoded("openai-chat", error(code="content_filter"), 400).billed  # the code is Azure's own
    assert not decoded("@openai", error(code="invalid_prompt"), 400).billed


def test_the_server_may_say_whether_to_retry():
    assert decoded("anthropic", error(), 400, {"x-should-retry": "true"}).kind == "transient"
    assert decoded("anthropic", error(), 500, {"x-should-retry": "false"}).kind == "bad_request"


def test_a_rejected_max_tokens_names_the_fix():
    message = "Unsupported parameter: 'max_tokens' is not supported here. Use 'max_completion_tokens' instead."
    fault = decoded("openai-chat", error(message, param="max_tokens", code="unsupported_parameter"), 400)
    assert fault.kind == "unavailable"
    assert "`preset: openai`" in fault.detail


def test_a_detail_is_one_short_printable_line():
    detail = decoded("openai-chat", error("a\r\n\x1b[2Jb\u2028" * 9999), 500).detail
    assert detail.isprintable()
    assert 0 < len(detail) <= 300


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "3"}, {}, 3),
        ({"retry-after": " 0.25 "}, {}, 0.25),
        ({"retry-after": "0"}, {}, 0),
        ({"retry-after": "2s"}, {}, 2),
        ({"retry-after": "Fri, 15 Jan 2027 08:00:07 GMT"}, {}, 7),
        ({"retry-after": "Friday, 15-Jan-27 08:00:07 GMT"}, {}, 7),
        ({"retry-after": "Fri Jan 15 08:00:07 2027"}, {}, 7),
        ({"retry-after": "Fri, 15 Jan 2027 07:00:00 GMT"}, {}, 0),
        ({"retry-after": "Fri, 15 Jan 2027 07:00:07 GMT", "date": "Fri, 15 Jan 2027 07:00:00 GMT"}, {}, 7),
        ({"retry-after": "1800000006"}, {}, 6),
        ({"retry-after-ms": "1500.5", "retry-after": "9"}, {}, 1.5005),
        ({"x-ms-retry-after-ms": "20"}, {}, 0.02),
        ({"retry-after-ms": "nan", "retry-after": "9"}, {}, 9),
        *[({"retry-after": junk}, {}, None) for junk in ("-1", "nan", "inf", "soon", "9999-99-99", "")],
        ({}, error(details=[{"retryDelay": "7.5s"}]), 7.5),
        ({}, error("Please try again in 1.2s."), 1.2),
        ({}, error("Please try again in 20ms."), 0.02),
        ({}, error("Please try again in 6m0s."), 360),
        ({}, error("Please retry after 12 seconds."), 12),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "2m59.5s"}, {}, 179.5),
        ({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "2m"}, {}, None),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1800000004000"}, {}, 4),
        (
            {
                "anthropic-ratelimit-requests-remaining": "0",
                "anthropic-ratelimit-requests-reset": "2027-01-15T08:00:05Z",
            },
            {},
            5,
        ),
    ],
)
def test_every_spelling_of_a_wait_is_read(headers, body, seconds):
    assert decoded("openai-chat", body, 429, headers).retry_after == pytest.approx(seconds)


def test_limits_are_read_from_headers():
    openai = {"x-ratelimit-limit-requests": "500", "x-ratelimit-limit-tokens": "30000"}
    anthropic = {
        f"anthropic-ratelimit-{kind}-limit": value
        for kind, value in {"requests": "50", "tokens": "80", "input-tokens": "400", "output-tokens": "80"}.items()
    }
    assert announced_limits(route("@openai"), openai) == Limits(rpm=500, tpm=30000)
    assert announced_limits(route("@groq"), openai) == Limits(tpm=30000)  # its request limit is per day
    assert announced_limits(route("anthropic"), anthropic) == Limits(rpm=50, input_tpm=400, output_tpm=80)
    assert announced_limits(route("@azure"), dict(zip(openai, ["-1", "0"], strict=True))) is None
    assert announced_limits(route(), {}) is None


@pytest.mark.parametrize(
    ("status", "error", "finish"),
    [
        (400, {"type": "invalid_request_error", "message": "Output blocked by content filtering policy"}, "refused"),
        (400, {"message": "Content Exists Risk", "code": "invalid_request_error"}, "refused"),
        (400, {"message": "No.", "code": "data_inspection_failed"}, "refused"),
        (400, {"message": "The request was rejected because it was considered high risk"}, "refused"),
        (400, {"message": "Your prompt was flagged as potentially violating our usage policy."}, "refused"),
        (400, {"message": "… max_tokens or model output limit was reached.", "param": "max_tokens"}, "truncated"),
        (
            400,
            {"code": "json_validate_failed", "failed_generation": "max completion tokens reached before generating"},
            "truncated",
        ),
        (400, {"code": "json_validate_failed", "failed_generation": "Content Exists Risk"}, "malformed"),
        (400, {"code": "tool_use_failed"}, "malformed"),
    ],
)
def test_an_error_about_what_the_model_wrote_is_a_reply_that_may_be_billed(status, error, finish):
    payload = RawPayload(status, {}, json.dumps({"error": error}).encode())
    reply = wire_format(route()).decode(payload)
    assert (reply.finish, reply.text, reply.billed, reply.usage) == (finish, "", True, None)
    as_released = wire_format(route(format_1=True)).decode(payload)
    assert isinstance(as_released, Fault) and not as_released.billed


@pytest.mark.parametrize(
    ("status", "message", "headers", "kind", "advice"),
    [
        (403, "You don't have access to the model with the specified model ID.", {}, "unavailable", ""),
        (403, "Author acme is banned", {}, "unavailable", ""),
        (403, "This site was blocked by our content filter", {}, "bad_key", ""),
        (404, "No endpoints found that satisfy the max price for this request", {}, "unavailable", "`price`"),
        (429, "Rate limit exceeded", {"x-ratelimit-limit-req-minute": "0"}, "unavailable", "plan allows"),
        (429, "Rate limit exceeded", {"x-ratelimit-limit-req-minute": "60"}, "throttled", ""),
        (400, "anthropic-workspace-id is required for this key", {}, "bad_key", "`headers: "),
    ],
)
def test_an_error_stops_no_more_than_it_is_about(status, message, headers, kind, advice):
    fault = decoded("openai-chat", {"error": {"message": message}}, status, headers)
    assert fault.kind == kind and advice in fault.detail


@pytest.mark.parametrize("requests", ["req", "requests"])
def test_limits_that_name_their_minute_are_read(requests):
    headers = {f"x-ratelimit-limit-{requests}-minute": "50", "x-ratelimit-limit-tokens-minute": "9000"}
    assert announced_limits(route("@mistral"), headers) == Limits(50, 9000)
