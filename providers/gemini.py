"""Gemini's generateContent API."""

from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec import Struct

from panelrun.providers.cost import checked_usage, total
from panelrun.providers.faults import read_error_in_success, unusable
from panelrun.providers.formats import JsonFormat, base64_of, joined, leading_system
from panelrun.providers.lenient_json import ShapeReader
from panelrun.providers.logprobs import reply_logprobs
from panelrun.providers.spellings import EFFORTS, IMAGES_AND_PDF, Prefill, Spelling
from panelrun.providers.streams import gemini_reply
from panelrun.providers.tools import GeminiTools
from panelrun.providers.wire import Attachment, Fault, Finish, Message, RawPayload, Reply, Route, Usage

_ROLES = {"user": "user", "assistant": "model"}
_FINISHES: dict[str | None, Finish] = {
    "STOP": "complete",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "truncated",
    "SAFETY": "refused",
    "RECITATION": "refused",
    "LANGUAGE": "refused",
    "BLOCKLIST": "refused",
    "PROHIBITED_CONTENT": "refused",
    "SPII": "refused",
    "ESCALATION": "refused",
    "MODEL_ARMOR": "refused",
    "IMAGE_SAFETY": "refused",
    "IMAGE_PROHIBITED_CONTENT": "refused",
    "IMAGE_RECITATION": "refused",
}
_ACCOUNT_RESTRICTED = "PUP_LIMITED_DISABLED"


class _Usage(Struct, gc=False, rename="camel"):
    prompt_token_count: Any = None
    tool_use_prompt_token_count: Any = None
    cached_content_token_count: Any = None
    candidates_token_count: Any = None
    thoughts_token_count: Any = None


class _Part(Struct, gc=False):
    text: Any = None
    thought: Any = None


class _Content(Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None
    logprobs_result: Any = None


class _Feedback(Struct, gc=False, rename="camel"):
    block_reason: str | None = None


class _Response(Struct, gc=False, rename="camel"):
    response_id: str | None = None
    model_version: str | None = None
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    error: Any = None


def model_path(model_id: str) -> str:
    collection, slash, name = model_id.partition("/")
    if not slash or collection not in ("models", "tunedModels"):
        collection, name = "models", model_id
    return f"/{collection}/{quote(name, safe='')}"


class Gemini(JsonFormat[_Response]):
    key_header: ClassVar[str | None] = "x-goog-api-key"
    reader = ShapeReader(_Response)
    assemble = staticmethod(gemini_reply)
    tools = GeminiTools()
    spelling = Spelling(
        max_tokens="generationConfig.maxOutputTokens",
        temperature="generationConfig.temperature",
        top_p="generationConfig.topP",
        seed="generationConfig.seed",
        stop="generationConfig.stopSequences",
        json_schema="generationConfig.responseJsonSchema",
        beside_schema={"generationConfig.responseMimeType": "application/json"},
        logprobs="generationConfig.logprobs",
        beside_logprobs={"generationConfig.responseLogprobs": True},
        media_types=IMAGES_AND_PDF,
        prefill=Prefill(),
        stream={},
        stream_above=32_768,  # where Gemini 4 ends a reply that does not stream
        reasoning={
            "off": {"generationConfig.thinkingConfig.thinkingBudget": 0},
            "hidden": {"generationConfig.thinkingConfig.includeThoughts": False},
            **{word: {"generationConfig.thinkingConfig.thinkingLevel": word.upper()} for word in EFFORTS[:-1]},
        },
    )

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        address = self.address(f"{model_path(route.model_id)}:streamGenerateContent")
        self.stream_url = f"{address}{'&' if '?' in address else '?'}alt=sse"

    def path(self) -> str:
        return f"{model_path(self.route.model_id)}:generateContent"

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        system, turns = leading_system(messages, "gemini")
        contents = self.turns(turns, _turn, all_of_them=True)
        if system is None:
            return {"contents": contents}
        return {"systemInstruction": {"role": "user", "parts": [{"text": system}]}, "contents": contents}

    def read(self, body: _Response, payload: RawPayload) -> Reply | Fault:
        usage = _usage(body.usage_metadata) if body.usage_metadata else None
        if body.error:
            return read_error_in_success(self.route, payload, body.error, usage)
        reply = Reply("refused", "", usage=usage, served_model=body.model_version, request_id=body.response_id)
        if body.prompt_feedback and body.prompt_feedback.block_reason:
            reply.finish_reason = body.prompt_feedback.block_reason
            return reply
        if not body.candidates:
            return unusable("no_choices", "the reply has no candidates", usage)
        candidate = body.candidates[0]
        reason = candidate.finish_reason
        if reason == _ACCOUNT_RESTRICTED:
            return Fault("bad_key", "account_restricted", f"the account is restricted ({reason})", usage, billed=True)
        parts = (candidate.content and candidate.content.parts) or ()
        text = joined([part.text for part in parts if not part.thought and part.text is not None])
        if text is None:
            return unusable("malformed_reply", "a part's text is not text", usage)
        reply.finish, reply.text, reply.finish_reason = _FINISHES.get(reason, "other"), text, reason
        reply.reasoning = joined([part.text for part in parts if part.thought and part.text]) or None
        if candidate.logprobs_result:
            reply.logprobs = reply_logprobs(candidate.logprobs_result)
        return reply


def _turn(message: Message) -> dict[str, Any]:
    return {"role": _ROLES[message.role], "parts": [_part(part) for part in message.parts or (message.content,)]}


def _part(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": base64_of(part)}}


def _usage(usage: _Usage) -> Usage | None:
    if usage.prompt_token_count is None:
        return None
    return checked_usage(
        total(usage.prompt_token_count, usage.tool_use_prompt_token_count),
        total(usage.candidates_token_count, usage.thoughts_token_count),
        usage.thoughts_token_count,
        usage.cached_content_token_count,
    )
