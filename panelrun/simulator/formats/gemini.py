"""Gemini's generateContent format."""

from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from panelrun.providers.wire import Attachment, Message, ToolCall
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import REASONING_TEXT, Completion, ErrorKind, Prompt, RejectedError, Request
from panelrun.simulator.formats import events
from panelrun.simulator.formats.base import (
    SIGNATURE,
    Format,
    Json,
    TopLogprobs,
    attachment,
    decode,
    message,
    result,
    with_results_matched,
)

_FINISH_REASONS = {"complete": "STOP", "truncated": "MAX_TOKENS", "refused": "SAFETY"}
_ERRORS: dict[ErrorKind, tuple[int, str]] = {
    "bad_request": (400, "INVALID_ARGUMENT"),
    "rejected_setting": (400, "INVALID_ARGUMENT"),
    "too_large": (400, "INVALID_ARGUMENT"),
    "bad_key": (400, "INVALID_ARGUMENT"),
    "unknown_model": (404, "NOT_FOUND"),
    "not_found": (404, "NOT_FOUND"),
    "rate_limited": (429, "RESOURCE_EXHAUSTED"),
    "out_of_money": (402, "RESOURCE_EXHAUSTED"),
    "server_error": (500, "INTERNAL"),
    "overloaded": (503, "UNAVAILABLE"),
}


class _Blob(msgspec.Struct, rename="camel", gc=False):
    mime_type: str
    data: str


class _Call(msgspec.Struct, gc=False):
    name: str
    args: Json = {}


class _Result(msgspec.Struct, gc=False):
    name: str
    response: Json


class _Tools(msgspec.Struct, rename="camel", gc=False):
    function_declarations: list[_Call]


class _Part(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    text: str = ""
    inline_data: _Blob | None = None
    thought: bool = False
    thought_signature: str | None = None
    function_call: _Call | None = None
    function_response: _Result | None = None

    def read(self) -> str | Attachment:
        return attachment(self.inline_data.mime_type, self.inline_data.data) if self.inline_data else self.text


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part]
    role: Literal["user", "model"] = "user"

    def read(self) -> list[Message]:
        if answers := [part.function_response for part in self.parts if part.function_response]:
            return [result(str(each.response.get("output", each.response)), None, each.name) for each in answers]
        said = message(
            "user" if self.role == "user" else "assistant", [part for part in self.parts if not part.thought]
        )
        calls = [(part.function_call, part.thought_signature) for part in self.parts if part.function_call]
        if calls and calls[0][1] != SIGNATURE:
            raise RejectedError("bad_request", "Function call is missing a thought_signature in functionCall parts.")
        return [replace(said, tool_calls=tuple(ToolCall(call.name, call.args) for call, _ in calls))]


class _GenerationConfig(msgspec.Struct, rename="camel", frozen=True, gc=False):
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    response_logprobs: bool = False
    logprobs: TopLogprobs = 0


class _Body(msgspec.Struct, rename="camel", gc=False):
    contents: Annotated[list[_Content], msgspec.Meta(min_length=1)]
    tools: tuple[_Tools, ...] = ()
    system_instruction: _Content | None = None
    generation_config: _GenerationConfig = _GenerationConfig()


_BODY = msgspec.json.Decoder(_Body)


class Gemini(Format):
    usage_keys = ("usageMetadata",)
    answer_key = "candidates"
    counts_cache_writes = False
    request_id_header = None

    def read(self, request: Request) -> Prompt:
        body = decode(_BODY, request.body)
        messages = with_results_matched([each for turn in body.contents for each in turn.read()])
        if body.system_instruction:
            messages.insert(0, message("system", body.system_instruction.parts))
        model = request.path.partition("/models/")[2].rpartition(":")[0]
        config = body.generation_config
        listed, stream = config.logprobs if config.response_logprobs else None, ":stream" in request.path
        if stream and request.query.get("alt") != "sse":
            raise RejectedError("bad_request", "The simulator streams only with ?alt=sse.")
        return Prompt(model, messages, config.max_output_tokens, listed, has_tools=bool(body.tools), stream=stream)

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json:
        parts: list[Json] = [{"text": completion.text}] if completion.text else []
        for at, call in enumerate(completion.tool_calls):
            signed = {} if at else {"thoughtSignature": SIGNATURE}
            parts.append({"functionCall": {"name": call.name, "args": call.arguments}, **signed})
        if completion.reasoning_tokens:
            parts.insert(0, {"text": REASONING_TEXT, "thought": True})
        content = {"role": "model", "parts": parts} if parts else {"role": "model"}
        candidate: Json = {"content": content, "finishReason": _FINISH_REASONS[completion.finish], "index": 0}
        if completion.logprobs:
            candidate["logprobsResult"] = {
                "chosenCandidates": [_token(each.token, each.logprob) for each in completion.logprobs],
                "topCandidates": [{"candidates": [_token(*top) for top in each.top]} for each in completion.logprobs],
            }
        counts = {
            "promptTokenCount": completion.input_tokens,
            "cachedContentTokenCount": completion.cached_tokens,
            "candidatesTokenCount": completion.text_tokens,
            "thoughtsTokenCount": completion.reasoning_tokens,
            "totalTokenCount": completion.input_tokens + completion.output_tokens,
        }
        return {
            "candidates": [candidate],
            "usageMetadata": {name: count for name, count in counts.items() if count},  # protobuf leaves zeros out
            "modelVersion": completion.model,
            "responseId": completion.id,
        }

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]:
        return list(map(events.data, events.gemini_events(reply)))

    def error_event(self, error: Json) -> bytes:
        return events.line(error)

    def set_unknown_finish(self, reply: Json) -> None:
        reply["candidates"][0]["finishReason"] = "NEWLY_INVENTED"

    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]:
        status, name = _ERRORS[kind]
        error: Json = {"code": status, "message": message, "status": name}
        if kind == "bad_key":
            error["details"] = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]
        return status, {"error": error}


def _token(token: str, logprob: float) -> Json:
    return {name: value for name, value in (("token", token), ("logProbability", logprob)) if value}


GEMINI = Gemini()
