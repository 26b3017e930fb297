"""Anthropic's Messages format."""

import time
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from panelrun.providers.wire import Attachment, Message, ToolCall
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import REASONING_TEXT, Completion, ErrorKind, Prompt, RejectedError, Request
from panelrun.simulator.formats import events
from panelrun.simulator.formats.base import (
    Format,
    Json,
    TextPart,
    attachment,
    decode,
    message,
    result,
    rfc3339,
    with_results_matched,
)
from panelrun.simulator.limits import LimitStatus

_VERSION_WITH_SAMPLING, _VERSION_WITHOUT_SAMPLING = b"2023-06-01", b"2026-10-21"
_STOP_REASONS = {"complete": "end_turn", "truncated": "max_tokens", "refused": "refusal"}
_ERRORS: dict[ErrorKind, tuple[int, str]] = {
    "bad_request": (400, "invalid_request_error"),
    "rejected_setting": (400, "invalid_request_error"),
    "too_large": (413, "request_too_large"),
    "bad_key": (401, "authentication_error"),
    "unknown_model": (404, "not_found_error"),
    "not_found": (404, "not_found_error"),
    "rate_limited": (429, "rate_limit_error"),
    "out_of_money": (400, "invalid_request_error"),
    "server_error": (500, "api_error"),
    "overloaded": (529, "overloaded_error"),
}


class _Source(msgspec.Struct, tag="base64", gc=False):
    media_type: str
    data: str


class _Image(msgspec.Struct, tag="image", gc=False):
    source: _Source

    def read(self) -> Attachment:
        return attachment(self.source.media_type, self.source.data)


class _Document(_Image, tag="document", gc=False):
    pass


class _Thinking(msgspec.Struct, tag="thinking", gc=False):
    thinking: str
    signature: str


class _ToolUse(msgspec.Struct, tag="tool_use", gc=False):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct, tag="tool_result", gc=False):
    tool_use_id: str
    content: str


class _Tool(msgspec.Struct, gc=False):
    name: str
    input_schema: Json


class _Turn(msgspec.Struct, gc=False):
    role: Literal["user", "assistant"]
    content: str | list[TextPart | _Image | _Document | _Thinking | _ToolUse | _ToolResult]

    def read(self) -> list[Message]:
        if isinstance(blocks := self.content, str):
            return [Message(self.role, blocks)]
        if any(block != _THOUGHT for block in blocks if isinstance(block, _Thinking)):
            raise RejectedError("bad_request", "messages: `thinking` blocks cannot be modified")
        results = [result(block.content, block.tool_use_id) for block in blocks if isinstance(block, _ToolResult)]
        said = message(self.role, [block for block in blocks if isinstance(block, TextPart | _Image)])
        calls = tuple(ToolCall(block.name, block.input, block.id) for block in blocks if isinstance(block, _ToolUse))
        return results if len(results) == len(blocks) > 0 else [*results, replace(said, tool_calls=calls)]


class _Body(msgspec.Struct, gc=False):
    messages: Annotated[list[_Turn], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    model: str | None = None
    anthropic_version: str | None = None
    system: str | list[TextPart] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: tuple[_Tool, ...] = ()
    stream: bool = False


_THOUGHT = _Thinking(REASONING_TEXT, "simulated")
_BODY = msgspec.json.Decoder(_Body)


def _model(request: Request, body: _Body) -> str:
    if request.path.endswith("Predict"):  # as on Vertex
        if body.model is not None or body.anthropic_version != "vertex-2023-10-16":
            raise RejectedError("bad_request", "anthropic_version is required, and model is not permitted")
        return request.path.partition("/models/")[2].rpartition(":")[0]
    if body.model is None:
        raise RejectedError("bad_request", "model: Field required")
    return body.model


class Anthropic(Format):
    answer_key = "content"
    request_id_header = "request-id"

    def read(self, request: Request) -> Prompt:
        version = request.headers.get(b"anthropic-version")
        if version not in (_VERSION_WITH_SAMPLING, _VERSION_WITHOUT_SAMPLING):
            raise RejectedError("bad_request", "anthropic-version: a known version is required")
        body = decode(_BODY, request.body)
        for setting in ("temperature", "top_p", "top_k") if version == _VERSION_WITHOUT_SAMPLING else ():
            if getattr(body, setting) is not None:
                raise RejectedError("rejected_setting", f"`{setting}` is not supported under this anthropic-version.")
        messages = with_results_matched([each for turn in body.messages for each in turn.read()])
        if body.system is not None:
            messages.insert(0, message("system", body.system))
        if messages[-1].role == "assistant" and messages[-1].content[-1:].isspace():
            raise RejectedError("bad_request", "messages: final assistant content cannot end with trailing whitespace")
        return Prompt(_model(request, body), messages, body.max_tokens, has_tools=bool(body.tools), stream=body.stream)

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json:
        content: list[Json] = [{"type": "text", "text": completion.text}] if completion.text else []
        for call in completion.tool_calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        if completion.reasoning_tokens:
            content.insert(0, msgspec.to_builtins(_THOUGHT))
        return {
            "id": completion.id,
            "type": "message",
            "role": "assistant",
            "model": completion.model,
            "content": content,
            "stop_reason": "tool_use" if completion.tool_calls else _STOP_REASONS[completion.finish],
            "stop_sequence": None,
            "stop_details": {"type": "refusal", "category": "frontier_llm"} if completion.finish == "refused" else None,
            "usage": {
                "input_tokens": completion.input_tokens - completion.cached_tokens - completion.cache_write_tokens,
                "cache_read_input_tokens": completion.cached_tokens,
                "cache_creation_input_tokens": completion.cache_write_tokens,
                "output_tokens": completion.output_tokens,
                "output_tokens_details": {"thinking_tokens": completion.reasoning_tokens},
            },
        }

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]:
        return list(map(events.named, events.anthropic_events(reply)))

    def error_event(self, error: Json) -> bytes:
        return events.named(error)

    def set_unknown_finish(self, reply: Json) -> None:
        reply["stop_reason"] = "newly_invented"

    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]:
        status, error_type = _ERRORS[kind]
        return status, {"type": "error", "error": {"type": error_type, "message": message}, "request_id": None}

    def limit_headers(self, statuses: Iterable[LimitStatus]) -> dict[str, str]:
        headers = {}
        for quantity, per_minute, remaining, reset in statuses:
            headers[f"anthropic-ratelimit-{quantity}-limit"] = str(per_minute)
            headers[f"anthropic-ratelimit-{quantity}-remaining"] = str(remaining)
            headers[f"anthropic-ratelimit-{quantity}-reset"] = rfc3339(time.time() + reset)
        return headers


ANTHROPIC = Anthropic()
