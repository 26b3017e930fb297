"""A request and its answer, as HTTP and as the simulated model sees them."""

from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec

from panelrun.providers.wire import Message, TokenLogprob, ToolCall

CHARACTERS_PER_TOKEN = 4
SURROGATE_MARK = "\uf8ff"  # stands in until the JSON is written, as no encoder will write a lone surrogate
REASONING_TEXT = "Simulated reasoning."
TOOL_PROMPT_TOKENS = 346  # that a vendor adds to explain tools
_ATTACHMENT_TOKENS = 85
_REFUSAL = "I cannot help with that."

Finish = Literal["complete", "truncated", "refused"]
Delivery = Literal["whole", "drop", "stall", "drip", "endless"]
ErrorKind = Literal[
    "bad_request",
    "rejected_setting",
    "too_large",
    "bad_key",
    "unknown_model",
    "not_found",
    "rate_limited",
    "out_of_money",
    "server_error",
    "overloaded",
]


class Request(msgspec.Struct, gc=False):
    method: bytes
    path: str
    query_string: str
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.query_string))

    @property
    def origin(self) -> str:
        return f"http://{self.header(b'host')}"


class Response(msgspec.Struct, gc=False):
    status: int
    body: bytes
    headers: dict[str, str] = {}
    delay: float = 0.0
    delivery: Delivery = "whole"
    drip_seconds: float = 1.0
    events: list[bytes] | None = None  # of a stream, in place of `body`. They are spread over `delay`.
    on_end: Callable[[bool], None] | None = None  # told whether the client hung up first


Handler = Callable[..., Response]  # takes the request, then the groups of its path


def json_response(content: Any, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(content))


class RejectedError(Exception):
    """A request that the provider turns down; each format words it in its own way."""

    def __init__(self, kind: ErrorKind, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class Prompt(msgspec.Struct, gc=False):
    model: str
    messages: list[Message]
    cap: int | None  # on output tokens, reasoning included
    logprobs: int | None = None  # how many of the likeliest tokens to list
    echo: str = ""  # a prefill that the reply is to repeat
    has_tools: bool = False
    stream: bool = False
    stream_usage: bool = False  # a chat stream has none unless it is asked


class Answer(msgspec.Struct, frozen=True, gc=False):
    """What the simulated model does with a prompt."""

    text: str
    finish: Finish
    output_tokens: int
    fault: Literal["failed", "unavailable"] | None = None  # then there is no reply, and nothing to pay
    chances: tuple[tuple[str, float], ...] = ()  # of each text that it might have written
    tool_calls: tuple[ToolCall, ...] = ()


class Completion(msgspec.Struct, gc=False):
    id: str
    model: str
    text: str
    finish: Finish
    input_tokens: int  # cached tokens and cache writes included
    text_tokens: int
    reasoning_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    cost: int = 0  # nano-dollars
    logprobs: tuple[TokenLogprob, ...] | None = None
    tool_calls: tuple[ToolCall, ...] = ()  # each with an id

    @property
    def output_tokens(self) -> int:
        return self.text_tokens + self.reasoning_tokens


def count_tokens(text: str) -> int:
    return max(len(text) // CHARACTERS_PER_TOKEN, 1) if text else 0


def count_input_tokens(messages: list[Message]) -> int:
    tokens = 0
    for message in messages:
        tokens += count_tokens(message.content) + 3  # a turn has markers around it
        if message.tool_calls and message.role == "assistant":
            tokens += sum(count_tokens(str(call)) for call in message.tool_calls)
        if message.parts:
            tokens += sum(min(each.size // CHARACTERS_PER_TOKEN, _ATTACHMENT_TOKENS) for each in message.attachments)
    return tokens


def within(answer: Answer, room: int) -> Answer:
    """Cut short if it has more than `room` tokens."""
    if answer.output_tokens <= room:
        return answer
    text = answer.text[: len(answer.text) * room // answer.output_tokens]
    return Answer(text, "truncated", room, chances=answer.chances)


def spoil(answer: Answer, how: str, cap: int | None) -> Answer:
    match how:
        case "truncated":
            return Answer(answer.text[: len(answer.text) // 2], "truncated", cap or answer.output_tokens)
        case "refused":
            return Answer(_REFUSAL, "refused", min(count_tokens(_REFUSAL), cap or len(_REFUSAL)))
        case "empty":
            return Answer("", "complete", 0)
        case "lone_surrogate":
            return Answer(answer.text + SURROGATE_MARK, answer.finish, answer.output_tokens)
    return answer
