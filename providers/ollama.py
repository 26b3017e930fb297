"""Ollama's own chat API which, unlike its /v1 route, can be told not to cut a prompt."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from panelrun.providers.cost import checked_usage, total
from panelrun.providers.faults import read_error_in_success, unusable
from panelrun.providers.formats import JsonFormat, base64_of
from panelrun.providers.lenient_json import ShapeReader
from panelrun.providers.logprobs import reply_logprobs
from panelrun.providers.spellings import IMAGES, Fields, Prefill, Spelling, efforts
from panelrun.providers.streams import ollama_reply
from panelrun.providers.tools import OllamaTools
from panelrun.providers.wire import Fault, Finish, Message, RawPayload, Reply, Settings, UnsupportedSettingError

_FINISHES: dict[str | None, Finish] = {"stop": "complete", "length": "truncated"}
_NEVER_RAN = {"load", "unload"}
_LEAST_ROOM_FOR_PROMPT = 4096
_SMALLEST_WINDOW = 8192


class _Message(Struct, gc=False):
    content: Any = None
    thinking: str | None = None


class _Response(Struct, gc=False):
    model: str | None = None
    message: _Message | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Any = None
    eval_count: Any = None
    logprobs: Any = None
    error: Any = None


class Ollama(JsonFormat[_Response]):
    reader = ShapeReader(_Response)
    assemble = staticmethod(ollama_reply)
    tools = OllamaTools()
    spelling = Spelling(
        max_tokens="options.num_predict",
        temperature="options.temperature",
        top_p="options.top_p",
        seed="options.seed",
        stop="options.stop",
        json_schema="format",
        logprobs="top_logprobs",
        beside_logprobs={"logprobs": True},
        media_types=IMAGES,
        prefill=Prefill(),
        tool_choices=("auto",),
        reasoning={"off": {"think": False}, **efforts("think", ("low", "medium", "high"))},
        # Left to itself, Ollama drops the front of a long prompt and answers 200.
        always={"stream": False, "truncate": False, "shift": False},
    )

    def path(self) -> str:
        return "/chat"

    def address(self, path: str) -> str:
        """The API has no version in its path, so a base URL is written with or without /api."""
        has_api = urlsplit(self.route.base_url).path.rstrip("/").endswith("/api")
        return super().address(path if has_api else f"/api{path}")

    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        return {"model": self.route.model_id, "messages": self.turns(messages, _turn)}

    def streamed(self, end: bytes) -> bytes:
        return b'"stream":true,"truncate"'.join(end.rsplit(b'"stream":false,"truncate"', 1))

    def api_fields(self, settings: Settings) -> Fields:
        # The default window follows the GPU's memory. Ours ignores the prompt, as each change reloads the model.
        needed = (settings.max_tokens or 0) + _LEAST_ROOM_FOR_PROMPT
        return {"options.num_ctx": max(_SMALLEST_WINDOW, 1 << (needed - 1).bit_length())}

    def read(self, body: _Response, payload: RawPayload) -> Reply | Fault:
        usage = None
        if body.prompt_eval_count is not None:
            usage = checked_usage(total(body.prompt_eval_count), total(body.eval_count))
        if body.error:
            return read_error_in_success(self.route, payload, body.error, usage)
        if body.message is None:
            return unusable("no_choices", "the reply has no message", usage)
        if body.done is False or body.done_reason in _NEVER_RAN:
            return unusable("aborted", "the server stopped before the model had finished", usage)
        text = "" if body.message.content is None else body.message.content
        if not isinstance(text, str):
            return unusable("malformed_reply", "the message's content is not text", usage)
        finish = _FINISHES.get(body.done_reason, "other")
        reply = Reply(finish, text, body.done_reason, body.message.thinking or None, usage, served_model=body.model)
        if body.logprobs:
            reply.logprobs = reply_logprobs(body.logprobs)
        return reply


def _turn(message: Message) -> dict[str, Any]:
    places = [at for at, part in enumerate(message.parts) if not isinstance(part, str)]
    if places[-1] - places[0] >= len(places):
        raise UnsupportedSettingError(
            "prompt: the ollama API puts a message's images before all its text, so text between two images would "
            "lose its place; put the images together, or in messages of their own"
        )
    return {"role": message.role, "content": message.content, "images": list(map(base64_of, message.attachments))}
