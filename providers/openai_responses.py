"""The OpenAI Responses API."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from panelrun.providers.cost import checked_usage, count
from panelrun.providers.faults import read_error_in_success, unusable
from panelrun.providers.formats import JsonFormat, base64_of, file_name, joined
from panelrun.providers.lenient_json import ShapeReader
from panelrun.providers.logprobs import reply_logprobs
from panelrun.providers.openai_chat import NO_DETAILS, StatedCost, TokenDetails
from panelrun.providers.spellings import RESPONSES
from panelrun.providers.streams import responses_reply
from panelrun.providers.tools import ResponsesTools
from panelrun.providers.wire import Attachment, Fault, Finish, Message, RawPayload, Reply, Usage

_FINISHES: dict[str | None, Finish] = {
    "completed": "complete",
    "max_output_tokens": "truncated",
    "max_messages": "truncated",
    "reasoning_deadline_exceeded": "truncated",
    "steered": "truncated",
    "content_filter": "refused",
}
_UNFINISHED = {"failed", "cancelled", "queued", "in_progress"}


class _Usage(StatedCost, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Part(Struct, gc=False):
    type: str | None = None
    text: Any = None
    refusal: str | None = None
    logprobs: list[Any] | None = None


class _Item(Struct, gc=False):
    type: str | None = None
    phase: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    incomplete_details: _Incomplete | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None


class OpenAIResponses(JsonFormat[_Response]):
    reader = ShapeReader(_Response)
    assemble = staticmethod(responses_reply)
    tools = ResponsesTools()
    spelling = RESPONSES

    def path(self) -> str:
        return "/responses"

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.route.model_id}
        if messages and messages[0].role == "system" and not messages[0].parts:  # these take no breakpoint
            body["instructions"], messages = messages[0].content, messages[1:]
        if len(messages) == 1 and messages[0].role == "user" and not messages[0].parts:
            body["input"] = messages[0].content
        else:
            body["input"] = self.turns(messages, _turn)
        return body

    def read(self, body: _Response, payload: RawPayload) -> Reply | Fault:
        usage = self._usage(body.usage) if body.usage else None
        if body.error:
            return read_error_in_success(self.route, payload, body.error, usage)
        if body.status in _UNFINISHED:
            return unusable("aborted", f"the response's status is {body.status}", usage)
        reason = (body.incomplete_details and body.incomplete_details.reason) or body.status
        finish = _FINISHES.get(reason, "other")
        if body.output is None and finish not in ("refused", "truncated"):
            return unusable("no_choices", "the response has no output", usage)
        answer: list[_Part] = []
        asides: list[_Part] = []
        for item in body.output or ():
            if item.type == "reasoning" or item.phase == "commentary":
                asides += (item.summary or []) + (item.content or [])
            elif item.type == "message":
                answer += item.content or ()
            elif finish == "complete" and item.type and item.type.endswith("_call"):
                finish, reason = "other", item.type
        text = joined([part.text for part in answer if part.type == "output_text"])
        if text is None:
            return unusable("malformed_reply", "an output_text part is not text", usage)
        if refusals := [part.refusal or "" for part in answer if part.type == "refusal"]:
            finish, text = "refused", text or "".join(refusals)
        reasoning = "\n".join([part.text for part in asides if isinstance(part.text, str)])
        reply = Reply(finish, text, reason, reasoning or None, usage, served_model=body.model, request_id=body.id)
        if tokens := [token for part in answer for token in part.logprobs or ()]:
            reply.logprobs = reply_logprobs(tokens)
        return reply

    def _usage(self, usage: _Usage) -> Usage | None:
        cache = usage.input_tokens_details or NO_DETAILS
        return checked_usage(
            count(usage.input_tokens),
            count(usage.output_tokens),
            (usage.output_tokens_details or NO_DETAILS).reasoning_tokens,
            cache.cached_tokens,
            cache.cache_write_tokens,
            usage.in_nano(self.route),
        )


def _turn(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": [_part(part) for part in message.parts]}


def _part(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "detail": "auto", "image_url": base64_of(part, as_url=True)}
    return {"type": "input_file", "filename": file_name(part), "file_data": base64_of(part, as_url=True)}
