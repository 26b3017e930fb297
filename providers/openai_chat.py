"""OpenAI Chat Completions, as OpenAI and the many compatible servers speak it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from panelrun.providers.cost import checked_usage, count, stated_nano
from panelrun.providers.faults import read_error_in_success, unusable
from panelrun.providers.formats import JsonFormat, base64_of, file_name, joined
from panelrun.providers.lenient_json import ShapeReader, dig
from panelrun.providers.logprobs import reply_logprobs
from panelrun.providers.presets import quirks
from panelrun.providers.spellings import CHAT
from panelrun.providers.streams import chat_reply
from panelrun.providers.tools import ChatTools
from panelrun.providers.wire import Attachment, Fault, Finish, Message, RawPayload, Reply, Route, Usage

_FINISHES: dict[str | None, Finish] = {
    "stop": "complete",
    "eos": "complete",
    "end_turn": "complete",
    "length": "truncated",
    "model_length": "truncated",
    "content_filter": "refused",
}
_SERVER_GAVE_UP = {"error", "abort", "aborted", "insufficient_system_resource"}


class TokenDetails(Struct, gc=False):
    cached_tokens: Any = None
    cache_write_tokens: Any = None
    reasoning_tokens: Any = None


class StatedCost(Struct, gc=False):
    """The fields of `usage` in which OpenRouter and xAI state the bill."""

    cost: Any = None
    is_byok: bool | None = None
    cost_details: Any = None
    cost_in_usd_ticks: Any = None

    def in_nano(self, route: Route) -> int | None:
        if self.cost_in_usd_ticks is not None:
            return stated_nano(self.cost_in_usd_ticks, 0.1) or None
        if self.cost is None or (stated := stated_nano(self.cost, 1e9)) is None:
            return None
        if self.is_byok:  # then `cost` is only the router's fee
            upstream = stated_nano(dig(self.cost_details, "upstream_inference_cost"), 1e9)
            return stated + upstream if upstream else None
        # A gateway that does not know a model's price says 0.
        return stated if stated or quirks(route).states_cost else None


class _Usage(StatedCost, gc=False):
    prompt_tokens: Any = None
    completion_tokens: Any = None
    total_tokens: Any = None
    prompt_cache_hit_tokens: Any = None
    num_cached_tokens: Any = None  # Mistral
    cached_tokens: Any = None  # Together, Moonshot
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class _Message(Struct, gc=False):
    content: Any = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    error: Any = None


class _Completion(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    provider: str | None = None
    openrouter_metadata: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


NO_DETAILS = TokenDetails()


class OpenAIChat(JsonFormat[_Completion]):
    reader = ShapeReader(_Completion)
    assemble = staticmethod(chat_reply)
    tools = ChatTools()
    spelling = CHAT

    def path(self) -> str:
        return "/chat/completions"

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        return {"model": self.route.model_id, "messages": self.turns(messages, _turn)}

    def read(self, body: _Completion, payload: RawPayload) -> Reply | Fault:
        usage = self._usage(body.usage) if body.usage else None
        choice = body.choices[0] if body.choices else None
        if error := body.error or (choice and choice.error):
            return read_error_in_success(self.route, payload, error, usage)
        if choice is None:
            return unusable("no_choices", "the reply has no choices", usage)
        reason = choice.finish_reason
        if reason in _SERVER_GAVE_UP:
            return unusable("aborted", f"the server gave up with finish_reason {reason}", usage)
        finish = _FINISHES.get(reason, "other")
        message = choice.message
        if message is None:
            if finish not in ("refused", "truncated"):
                return unusable("malformed_reply", "the choice has no message", usage)
            message = _Message()
        text, reasoning = message.content, message.reasoning or message.reasoning_content
        if type(text) is not str:
            text, thought = _chunks(text)
            if text is None:
                return unusable("malformed_reply", "the message's content is not text", usage)
            reasoning = reasoning or thought
        if message.refusal:
            finish, text = "refused", text or message.refusal
        return Reply(
            finish,
            text,
            reason,
            reasoning or None,
            usage,
            served_model=body.model,
            served_by=body.provider or _selected_host(body.openrouter_metadata),
            fingerprint=body.system_fingerprint,
            request_id=body.id,
            logprobs=reply_logprobs(choice.logprobs) if choice.logprobs else None,
        )

    def _usage(self, usage: _Usage) -> Usage | None:
        prompt, output = count(usage.prompt_tokens), count(usage.completion_tokens)
        if prompt is None or output is None:
            return None
        reasoning = count((usage.completion_tokens_details or NO_DETAILS).reasoning_tokens)
        # xAI and Gemini count reasoning beside completion_tokens; the total gives them away.
        if reasoning and reasoning > output:
            output += reasoning
        output = max(output, (count(usage.total_tokens) or 0) - prompt)
        cache = usage.prompt_tokens_details or NO_DETAILS
        cached = cache.cached_tokens or usage.prompt_cache_hit_tokens
        if not self.route.format_1:
            cached = count(cached or usage.num_cached_tokens or usage.cached_tokens) or 0
            prompt += cached if cached > prompt else 0  # Grok on Azure may count them beside the prompt
        return checked_usage(prompt, output, reasoning, cached, cache.cache_write_tokens, usage.in_nano(self.route))


def _turn(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": [_part(part) for part in message.parts]}


def _part(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": base64_of(part, as_url=True)}}
    return {"type": "file", "file": {"filename": file_name(part), "file_data": base64_of(part, as_url=True)}}


def _chunks(content: Any) -> tuple[str | None, str | None]:
    """The answer and the reasoning in content that is null or, as Mistral sends it, a list of chunks."""
    if content is None:
        return "", None
    if not isinstance(content, list) or not all(isinstance(chunk, dict) for chunk in content):
        return None, None
    texts = [chunk.get("text") for chunk in content if chunk.get("type") == "text"]
    thoughts = [chunk.get("thinking") for chunk in content if chunk.get("type") == "thinking"]
    parts = [dig(part, "text") for thought in thoughts if isinstance(thought, list) for part in thought]
    return joined(texts), joined(parts)


def _selected_host(metadata: Any) -> str | None:
    hosts = dig(metadata, "endpoints", "available") if metadata else None
    for host in hosts if isinstance(hosts, list) else ():
        if dig(host, "selected") and isinstance(name := host.get("provider"), str):
            return name
    return None
