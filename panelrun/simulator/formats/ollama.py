"""Ollama's own chat format. It has no way to say that a model refused, and no id for a reply."""

import time
from typing import Annotated

import msgspec

from panelrun.providers.wire import Message, Role, ToolCall
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import REASONING_TEXT, Completion, ErrorKind, Prompt, Request
from panelrun.simulator.formats import events
from panelrun.simulator.formats.base import (
    Format,
    Json,
    TopLogprobs,
    attachment,
    decode,
    listed_logprobs,
    result,
    rfc3339,
    with_results_matched,
)

_MEDIA_TYPES = {"iVBO": "image/png", "/9j/": "image/jpeg", "UklG": "image/webp"}  # by how their base64 starts
_STATUSES: dict[ErrorKind, int] = {
    "bad_request": 400,
    "rejected_setting": 400,
    "too_large": 400,
    "bad_key": 401,
    "unknown_model": 404,
    "not_found": 404,
    "rate_limited": 429,
    "out_of_money": 402,
    "server_error": 500,
    "overloaded": 503,
}


class _Function(msgspec.Struct, gc=False):
    name: str
    arguments: Json = {}


class _Call(msgspec.Struct, gc=False):
    function: _Function


class _Turn(msgspec.Struct, gc=False):
    role: Role
    content: str = ""
    images: tuple[str, ...] = ()
    tool_calls: tuple[_Call, ...] = ()
    tool_name: str = ""

    def read(self) -> Message:
        if self.role == "tool":
            return result(self.content, None, self.tool_name)
        if calls := tuple(ToolCall(call.function.name, call.function.arguments) for call in self.tool_calls):
            return Message(self.role, self.content, tool_calls=calls)
        images = [attachment(_MEDIA_TYPES.get(image[:4], "unknown"), image) for image in self.images]
        return Message.of(self.role, [*images, self.content])


class _Options(msgspec.Struct, frozen=True, gc=False):
    num_predict: int = -1


class _Body(msgspec.Struct, gc=False):
    model: str
    messages: Annotated[list[_Turn], msgspec.Meta(min_length=1)]
    options: _Options = _Options()
    tools: tuple[_Call, ...] = ()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream: bool = True


_BODY = msgspec.json.Decoder(_Body)


class Ollama(Format):
    usage_keys = ("prompt_eval_count", "eval_count")
    answer_key = "message"
    stream_type = "application/x-ndjson"
    counts_cache_reads = counts_cache_writes = False
    request_id_header = "x-request-id"  # ours, so that a test can tell any two replies apart

    def read(self, request: Request) -> Prompt:
        body = decode(_BODY, request.body)
        messages = with_results_matched([turn.read() for turn in body.messages])
        cap, listed = body.options.num_predict, body.top_logprobs if body.logprobs else None
        return Prompt(
            body.model, messages, cap if cap > 0 else None, listed, has_tools=bool(body.tools), stream=body.stream
        )

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json:
        message: Json = {"role": "assistant", "content": completion.text}
        if calls := completion.tool_calls:
            message["tool_calls"] = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        if completion.reasoning_tokens:
            message["thinking"] = REASONING_TEXT
        return {
            "model": completion.model,
            "created_at": rfc3339(time.time()),
            "message": message,
            "done": True,
            "done_reason": "length" if completion.finish == "truncated" else "stop",
            "prompt_eval_count": completion.input_tokens,
            "eval_count": completion.output_tokens,
            **({"logprobs": listed_logprobs(completion.logprobs)} if completion.logprobs else {}),
        }

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]:
        return list(map(events.line, events.ollama_events(reply)))

    def error_event(self, error: Json) -> bytes:
        return events.line(error)

    def set_unknown_finish(self, reply: Json) -> None:
        reply["done_reason"] = "newly_invented"

    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]:
        return _STATUSES[kind], {"error": message}


OLLAMA = Ollama()
