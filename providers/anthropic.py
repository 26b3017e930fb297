"""The Anthropic Messages API."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec import Struct

from panelrun.providers.cost import checked_usage, count, total
from panelrun.providers.faults import read_error_in_success, unusable
from panelrun.providers.formats import JsonFormat, base64_of, joined, leading_system
from panelrun.providers.lenient_json import ShapeReader
from panelrun.providers.spellings import ANTHROPIC, Fields
from panelrun.providers.streams import anthropic_reply
from panelrun.providers.tools import AnthropicTools
from panelrun.providers.wire import (
    Attachment,
    Fault,
    Finish,
    Message,
    RawPayload,
    Reply,
    Route,
    Settings,
    UnsupportedSettingError,
    Usage,
)

# The later version rejects temperature and top_p on every model, even on those that honour them under this one.
API_VERSION = "2023-06-01"
VERTEX_VERSION = "vertex-2023-10-16"

_FINISHES: dict[str | None, Finish] = {
    "end_turn": "complete",
    "stop_sequence": "complete",
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "refusal": "refused",
}
# A refusal before any output reports usage, yet in these categories it is not billed.
_FREE_REFUSALS = {"cyber", "general_harms", "cryptanalysis"}


class _OutputDetails(Struct, gc=False):
    thinking_tokens: Any = None


class _Usage(Struct, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    cache_read_input_tokens: Any = None
    cache_creation_input_tokens: Any = None
    output_tokens_details: _OutputDetails | None = None


class _Block(Struct, gc=False):
    type: str | None = None
    text: Any = None
    thinking: str | None = None


class _StopDetails(Struct, gc=False):
    category: str | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None
    error: Any = None


class Anthropic(JsonFormat[_Message]):
    api_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": API_VERSION}
    reader = ShapeReader(_Message)
    assemble = staticmethod(anthropic_reply)
    tools = AnthropicTools()
    spelling = ANTHROPIC

    def path(self) -> str:
        return "/messages"

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        system, others = leading_system(messages, "anthropic")
        turns = self.turns(others, _turn)
        if system is None:
            return {"model": self.route.model_id, "messages": turns}
        if messages[0].parts:
            system = self.turns(messages[:1], _turn)[0]["content"]
        return {"model": self.route.model_id, "system": system, "messages": turns}

    def api_fields(self, settings: Settings) -> Fields:
        if settings.max_tokens is None:
            raise UnsupportedSettingError("max_tokens: the anthropic API requires it; add it to the settings")
        return {}

    def read(self, body: _Message, payload: RawPayload) -> Reply | Fault:
        usage = _usage(body.usage) if body.usage else None
        if body.error:
            return read_error_in_success(self.route, payload, body.error, usage)
        finish = _FINISHES.get(body.stop_reason, "other")
        if body.content is None and finish not in ("refused", "truncated"):
            return unusable("no_choices", "the message has no content", usage)
        blocks = body.content or ()
        text = joined([block.text for block in blocks if block.type == "text"])
        if text is None:
            return unusable("malformed_reply", "a text block is not text", usage)
        reasoning = "\n".join([block.thinking for block in blocks if block.thinking])
        reply = Reply(
            finish, text, body.stop_reason, reasoning or None, usage, served_model=body.model, request_id=body.id
        )
        if finish == "refused" and body.stop_details and (category := body.stop_details.category):
            reply.finish_reason = f"refusal:{category}"
            if (
                self.route.dialect == "anthropic"
                and category in _FREE_REFUSALS
                and usage
                and not (usage.output or blocks)
            ):
                reply.billed = False
        return reply


class AnthropicOnVertex(Anthropic):
    """Vertex has the model in the address, and the version in the body."""

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self.stream_url = self.address(self.path("streamRawPredict"))

    def path(self, action: str = "rawPredict") -> str:
        return f"/models/{quote(self.route.model_id, safe='@')}:{action}"

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        fields = super().conversation(messages)
        del fields["model"]
        return {"anthropic_version": VERTEX_VERSION, **fields}


def _turn(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": [_block(part) for part in message.parts]}


def _block(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
    return {"type": "image" if part.is_image else "document", "source": source}


def _usage(usage: _Usage) -> Usage | None:
    if usage.input_tokens is None:
        return None
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    thinking = usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else None
    return checked_usage(total(usage.input_tokens, read, written), count(usage.output_tokens), thinking, read, written)
