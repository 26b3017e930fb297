"""OpenAI's Chat format, and what its Responses format shares with it."""

import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from panelrun.providers.wire import Attachment, Message, Role
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import REASONING_TEXT, Completion, ErrorKind, Prompt, Request
from panelrun.simulator.formats import events
from panelrun.simulator.formats.base import (
    Format,
    Json,
    Part,
    TextPart,
    TopLogprobs,
    attachment_at,
    decode,
    duration,
    listed_logprobs,
    message,
    read_call,
    result,
    with_results_matched,
    written_arguments,
)
from panelrun.simulator.limits import LimitStatus

Cap = Annotated[int, msgspec.Meta(ge=1)]

_ERRORS: dict[ErrorKind, tuple[int, str, str | None]] = {
    "bad_request": (400, "invalid_request_error", None),
    "rejected_setting": (400, "invalid_request_error", "unsupported_parameter"),
    "too_large": (429, "tokens", "rate_limit_exceeded"),
    "bad_key": (401, "invalid_request_error", "invalid_api_key"),
    "unknown_model": (404, "invalid_request_error", "model_not_found"),
    "not_found": (404, "invalid_request_error", None),
    "rate_limited": (429, "requests", "rate_limit_exceeded"),
    "out_of_money": (429, "insufficient_quota", "credit_balance_exhausted"),
    "server_error": (500, "server_error", None),
    "overloaded": (503, "server_error", "server_is_overloaded"),
}


def openai_message(role: Role | Literal["developer"], content: str | Sequence[Part]) -> Message:
    return message("system" if role == "developer" else role, content)


class OpenAI(Format):
    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]:
        status, error_type, code = _ERRORS[kind]
        param = "temperature" if kind == "rejected_setting" else None
        return status, {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def limit_headers(self, statuses: Iterable[LimitStatus]) -> dict[str, str]:
        headers = {}
        for quantity, per_minute, remaining, reset in statuses:
            if quantity in ("requests", "tokens"):
                headers[f"x-ratelimit-limit-{quantity}"] = str(per_minute)
                headers[f"x-ratelimit-remaining-{quantity}"] = str(remaining)
                headers[f"x-ratelimit-reset-{quantity}"] = duration(reset)
        return headers


class _Image(msgspec.Struct, tag="image_url", gc=False):
    image_url: dict[str, str]

    def read(self) -> Attachment:
        return attachment_at(self.image_url.get("url", ""))


class _File(msgspec.Struct, tag="file", gc=False):
    file: dict[str, str]

    def read(self) -> Attachment:
        return attachment_at(self.file.get("file_data", ""))


class _Function(msgspec.Struct, gc=False):
    name: str
    arguments: str = "{}"


class _Call(msgspec.Struct, tag="function", gc=False):
    id: str
    function: _Function


class _Tool(msgspec.Struct, tag="function", gc=False):
    function: _Function


class _Turn(msgspec.Struct, gc=False):
    role: Role | Literal["developer"]
    content: str | list[TextPart | _Image | _File] | None = None
    prefix: bool = False
    tool_calls: tuple[_Call, ...] = ()
    tool_call_id: str | None = None

    def read(self) -> Message:
        said = openai_message(self.role, self.content or "")
        if self.role == "tool":
            return result(said.content, self.tool_call_id)
        if not self.tool_calls:
            return said
        calls = (read_call(call.function.name, call.function.arguments, call.id) for call in self.tool_calls)
        return replace(said, tool_calls=tuple(calls))


class _ChatBody(msgspec.Struct, gc=False):
    messages: Annotated[list[_Turn], msgspec.Meta(min_length=1)]
    model: str = ""  # Azure's dated API names the deployment in the path
    max_completion_tokens: Cap | None = None
    max_tokens: Cap | None = None
    logprobs: bool | TopLogprobs = False  # Together takes the number here
    top_logprobs: Annotated[int, msgspec.Meta(ge=0)] = 0  # llama.cpp has no limit
    echo: bool = False
    tools: tuple[_Tool, ...] = ()
    stream_options: dict[str, bool] = {}
    stream: bool = False


_CHAT_BODY = msgspec.json.Decoder(_ChatBody)
_CHAT_FINISH = {"complete": "stop", "truncated": "length", "refused": "content_filter"}


class Chat(OpenAI):
    answer_key = "choices"

    def read(self, request: Request) -> Prompt:
        body = decode(_CHAT_BODY, request.body)
        model = request.path.partition("/deployments/")[2].partition("/")[0] or body.model
        messages = with_results_matched([turn.read() for turn in body.messages])
        prompt = Prompt(
            model,
            messages,
            body.max_completion_tokens or body.max_tokens,
            has_tools=bool(body.tools),
            stream=body.stream,
        )
        # Mistral, the one that takes no options, always sends it.
        prompt.stream_usage = body.stream_options.get("include_usage", "stral" in model)
        if body.logprobs is not False:
            prompt.logprobs = body.top_logprobs if body.logprobs is True else body.logprobs
        # llama.cpp repeats a prefill when asked to, and Mistral always.
        if messages[-1].role == "assistant" and (body.echo or (body.messages[-1].prefix and "deepseek" not in model)):
            prompt.echo = messages[-1].content
        return prompt

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.finish == "refused":
            message.update(content=None, refusal=completion.text)
        if completion.reasoning_tokens:
            message["reasoning"] = REASONING_TEXT
        output_tokens = completion.output_tokens
        usage: Json = {
            "prompt_tokens": completion.input_tokens,
            "completion_tokens": completion.text_tokens if behaviour.reasoning_beside else output_tokens,
            "total_tokens": completion.input_tokens + output_tokens,
            "prompt_tokens_details": cache_details(completion),
            "completion_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        }
        if behaviour.stated_cost == "usd":
            usage["cost"] = completion.cost / 1e9
        elif behaviour.stated_cost == "ticks":
            usage["cost_in_usd_ticks"] = completion.cost * 10
        choice: Json = {"index": 0, "message": message, "finish_reason": _CHAT_FINISH[completion.finish]}
        if calls := completion.tool_calls:
            functions = [(call.id, {"name": call.name, "arguments": written_arguments(call)}) for call in calls]
            message["tool_calls"] = [{"id": own, "type": "function", "function": each} for own, each in functions]
            message["content"], choice["finish_reason"] = completion.text or None, "tool_calls"
        if completion.logprobs is not None:
            choice["logprobs"] = {"content": listed_logprobs(completion.logprobs), "refusal": None}
        reply = {
            "id": completion.id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": completion.model,
            "system_fingerprint": behaviour.fingerprint,
            "choices": [choice],
            "usage": usage,
        }
        if behaviour.served_by:
            reply["provider"] = behaviour.served_by
        return reply

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]:
        return [*map(events.data, events.chat_events(reply, prompt.stream_usage)), events.DONE]

    def error_event(self, error: Json) -> bytes:
        return events.data(error)

    def set_unknown_finish(self, reply: Json) -> None:
        reply["choices"][0]["finish_reason"] = "newly_invented"


def cache_details(completion: Completion) -> Json:
    return {"cached_tokens": completion.cached_tokens, "cache_write_tokens": completion.cache_write_tokens}


CHAT = Chat()
