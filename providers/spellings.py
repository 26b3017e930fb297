"""How an API writes our settings, as data. A path such as `options.seed` names a nested field."""

from collections.abc import Mapping
from typing import Any

import msgspec

from panelrun.providers.wire import TOOL_CHOICES, MediaType

Fields = Mapping[str, Any]  # path -> value

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
IMAGES: tuple[MediaType, ...] = ("image/png", "image/jpeg", "image/webp")
IMAGES_AND_PDF: tuple[MediaType, ...] = (*IMAGES, "application/pdf")
NAMED_TOOL = "a tool's name"
SLOW_TOKENS_PER_HOUR = 128_000  # what Anthropic's SDK allows for
CHAT_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Prefill(msgspec.Struct, frozen=True, kw_only=True):
    """How a server is told to continue the last message."""

    in_message: Mapping[str, Any] = {}
    in_body: Mapping[str, Any] = {}
    echoed: bool = False  # its reply starts by repeating the prefill


class Spelling(msgspec.Struct, frozen=True, kw_only=True):
    """A setting whose path is None, or a reasoning word that is absent, cannot be carried."""

    max_tokens: str
    temperature: str = "temperature"
    top_p: str = "top_p"
    seed: str | None = None
    stop: str | None = None
    json_schema: str | None = None
    beside_schema: Fields = {}
    logprobs: str | None = None
    beside_logprobs: Fields = {}
    most_logprobs: int = 20
    media_types: tuple[MediaType, ...] = ()
    tool_choices: tuple[str, ...] = (*TOOL_CHOICES, NAMED_TOOL)
    prefill: Prefill | None = None  # None: a closing assistant turn is rejected, or taken as finished
    reasoning: Mapping[str, Fields] = {}
    always: Fields = {}
    stream: Mapping[str, Any] = msgspec.field(default_factory=lambda: {"stream": True})  # added to stream a call
    stream_above: int | None = None  # past this `max_tokens`, a call has to stream
    price_ceiling: str | None = None  # where a router takes the most that we will pay


def efforts(path: str, words: tuple[str, ...] = EFFORTS, beside: Fields | None = None) -> dict[str, Fields]:
    return {word: {**(beside or {}), path: word} for word in words}


CHAT = Spelling(
    # OpenAI prefers max_completion_tokens, but several compatible servers ignore that name without a word.
    max_tokens="max_tokens",
    seed="seed",
    stop="stop",
    json_schema="response_format.json_schema.schema",
    beside_schema={
        "response_format.type": "json_schema",
        "response_format.json_schema.name": "reply",
        "response_format.json_schema.strict": True,
    },
    logprobs="top_logprobs",
    beside_logprobs={"logprobs": True},
    stream=CHAT_STREAM,
    media_types=IMAGES_AND_PDF,
    reasoning={"off": {"reasoning_effort": "none"}, **efforts("reasoning_effort")},
)

RESPONSES = Spelling(
    max_tokens="max_output_tokens",
    json_schema="text.format.schema",
    beside_schema={"text.format.type": "json_schema", "text.format.name": "reply", "text.format.strict": True},
    logprobs="top_logprobs",
    beside_logprobs={"include": ["message.output_text.logprobs"]},
    media_types=IMAGES_AND_PDF,
    # No reasoning text comes back unless a summary is asked for.
    reasoning={"off": {"reasoning.effort": "none"}, "hidden": {}, **efforts("reasoning.effort")},
    always={"store": False},
)

ANTHROPIC = Spelling(
    max_tokens="max_tokens",
    stop="stop_sequences",
    json_schema="output_config.format.schema",
    beside_schema={"output_config.format.type": "json_schema"},
    media_types=IMAGES_AND_PDF,
    prefill=Prefill(),
    stream_above=600 * SLOW_TOKENS_PER_HOUR // 3600,  # it may be cut after ten minutes of silence
    reasoning={
        "off": {"thinking.type": "disabled"},
        "hidden": {"thinking.type": "adaptive", "thinking.display": "omitted"},
        **efforts("output_config.effort", EFFORTS[1:], beside={"thinking.type": "adaptive"}),
    },
)
