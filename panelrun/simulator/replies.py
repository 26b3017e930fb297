"""What a model writes and what it is billed for, and how a reply or a rejection goes on the wire, spoilt or not."""

import math
import time
from email.utils import formatdate
from random import Random

import msgspec

from panelrun.simulator.config import Behaviour, FaultRule, RetryAfter
from panelrun.simulator.exchange import (
    SURROGATE_MARK,
    TOOL_PROMPT_TOKENS,
    Answer,
    Completion,
    Prompt,
    RejectedError,
    Response,
    count_input_tokens,
    count_tokens,
    json_response,
    within,
)
from panelrun.simulator.faults import DELIVERIES, SIGNALS
from panelrun.simulator.formats.base import Format, Json, duration
from panelrun.simulator.logprobs import token_logprobs

_SAME_WHEN_STREAMED = ("scripted", "html_200", "drip", "endless")
_PROXY_PAGE = b"<!doctype html><html><head><title>Sign in</title></head><body>Please sign in.</body></html>"


def configured_answer(behaviour: Behaviour, prompt: Prompt, number: int, random: Random) -> Answer:
    if behaviour.reply == "text":
        text = behaviour.text
    else:
        text = prompt.messages[-1].content if behaviour.reply == "echo" else str(number)
    text = text.ljust(behaviour.pad_to, ".")
    tokens = count_tokens(text) if behaviour.output_tokens is None else behaviour.output_tokens
    return Answer(text, "complete", tokens + (behaviour.output_jitter and random.randint(0, behaviour.output_jitter)))


def writing_seconds(behaviour: Behaviour, random: Random) -> float:
    """How long the model takes over one reply. The heavy tail is a bounded Pareto distribution of shape 1/2."""
    if not behaviour.jitter:
        return behaviour.latency
    if not behaviour.heavy_tail:
        return behaviour.latency + behaviour.jitter * random.random()
    ratio = behaviour.latency / (behaviour.latency + behaviour.jitter)
    return behaviour.latency / (1 - random.random() * (1 - math.sqrt(ratio))) ** 2


def complete(wire: Format, reply_id: str, answer: Answer, prompt: Prompt, behaviour: Behaviour) -> Completion:
    reasoning = behaviour.reasoning_tokens
    if prompt.cap is not None:
        reasoning = min(reasoning, prompt.cap)
        answer = within(answer, prompt.cap - reasoning)
    input_tokens = behaviour.input_tokens
    if input_tokens is None:
        input_tokens = count_input_tokens(prompt.messages) + TOOL_PROMPT_TOKENS * prompt.has_tools
    cached = written = 0
    if behaviour.cached_tokens or behaviour.cache_write_tokens:
        cached = min(behaviour.cached_tokens, input_tokens) if wire.counts_cache_reads else 0
        written = min(behaviour.cache_write_tokens, input_tokens - cached) if wire.counts_cache_writes else 0
    model = behaviour.served_model or prompt.model
    reasoning += behaviour.overbilled_tokens
    text = prompt.echo + answer.text
    completion = Completion(
        reply_id, model, text, answer.finish, input_tokens, answer.output_tokens, reasoning, cached, written
    )
    if answer.tool_calls:
        calls = enumerate(answer.tool_calls)
        completion.tool_calls = tuple(msgspec.structs.replace(call, id=f"call_{reply_id}_{at}") for at, call in calls)
    if prompt.logprobs is not None and answer.finish != "refused":
        completion.logprobs = token_logprobs(answer, prompt.logprobs)
    return completion


def reply_response(wire: Format, reply: Json, prompt: Prompt, rule: FaultRule | None) -> Response:
    if prompt.stream and not (rule and rule.fault in _SAME_WHEN_STREAMED):
        return _stream_response(wire, reply, prompt, rule.fault if rule else "")
    if rule is None:
        return Response(200, msgspec.json.encode(reply))
    match rule.fault:
        case "scripted":
            return Response(200, rule.body, {name.lower(): value for name, value in rule.headers.items()})
        case "html_200":
            return Response(200, _PROXY_PAGE, {"content-type": "text/html"})
        case "error_in_200":
            return json_response({"error": {"code": 502, "message": "The upstream host failed."}})
        case "no_choices":
            reply = {key: value for key, value in reply.items() if key not in (wire.answer_key, *wire.usage_keys)}
    body = _written(msgspec.json.encode(_spoilt(wire, reply, rule.fault)), rule.fault)
    return Response(200, body, delivery=DELIVERIES.get(rule.fault, "whole"))


def _stream_response(wire: Format, reply: Json, prompt: Prompt, fault: str) -> Response:
    events = [_written(event, fault) for event in wire.events(_spoilt(wire, reply, fault), prompt)]
    if fault in ("drop", "stall", "no_choices", "error_in_200"):
        del events[len(events) // 2 :]
    if fault == "error_in_200":
        events.append(wire.error_event(wire.error("overloaded", "The server is overloaded.")[1]))
    headers = {"content-type": wire.stream_type}
    return Response(200, b"", headers, delivery=DELIVERIES.get(fault, "whole"), events=events)


def _spoilt(wire: Format, reply: Json, fault: str) -> Json:
    if fault == "unknown_finish":
        wire.set_unknown_finish(reply)
    return {key: value for key, value in reply.items() if fault != "missing_usage" or key not in wire.usage_keys}


def _written(body: bytes, fault: str) -> bytes:
    return body.replace(SURROGATE_MARK.encode(), rb"\ud83d") if fault == "lone_surrogate" else body


def signal_response(rule: FaultRule, spelling: RetryAfter | None) -> Response:
    signal = SIGNALS[rule.fault]
    body = msgspec.json.decode(msgspec.json.encode(signal.body))  # a copy, for the wait to be written in
    return _with_wait(signal.status, body, rule.retry_after or signal.retry_after, spelling)


def rejection_response(wire: Format, rejection: RejectedError, spelling: RetryAfter | None = None) -> Response:
    return _with_wait(*wire.error(rejection.kind, str(rejection)), rejection.retry_after, spelling)


def _with_wait(status: int, body: Json, seconds: float | None, spelling: RetryAfter | None) -> Response:
    if seconds is None or spelling is None:
        return json_response(body, status)
    milliseconds = math.ceil(seconds * 1000)
    headers = {
        "seconds": {"retry-after": str(math.ceil(seconds))},
        "fraction": {"retry-after": str(milliseconds / 1000)},
        "date": {"retry-after": formatdate(math.ceil(time.time() + seconds), usegmt=True)},
        "ms": {"retry-after-ms": str(milliseconds)},
        "x-ms": {"x-ms-retry-after-ms": str(milliseconds)},
    }.get(spelling, {})
    if isinstance(error := body["error"], dict):
        if spelling == "message":
            error["message"] += f" Please try again in {duration(milliseconds / 1000)}."
        elif spelling == "retry_info":
            info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{milliseconds / 1000}s"}
            error["details"] = [*error.get("details", ()), info]
    return Response(status, msgspec.json.encode(body), headers)
