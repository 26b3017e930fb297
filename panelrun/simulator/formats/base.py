"""What every format provides, and the pieces that several share."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Protocol, TypeVar, cast, get_args

import msgspec

from panelrun.providers.wire import Attachment, MediaType, Message, Role, TokenLogprob, ToolCall
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import Completion, ErrorKind, Prompt, RejectedError, Request
from panelrun.simulator.limits import LimitStatus

Json = dict[str, Any]
_ARGUMENTS = msgspec.json.Decoder(Json)
SIGNATURE = "c2ltdWxhdGVk"  # of reasoning, which has to come back with a tool's result
TopLogprobs = Annotated[int, msgspec.Meta(ge=0, le=20)]
Body = TypeVar("Body")


class Format(Protocol):
    answer_key: str
    usage_keys: tuple[str, ...] = ("usage",)
    counts_cache_reads: bool = True
    counts_cache_writes: bool = True
    request_id_header: str | None = "x-request-id"
    stream_type: str = "text/event-stream"

    def read(self, request: Request) -> Prompt: ...

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json: ...

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]: ...

    def error_event(self, error: Json) -> bytes:
        """`error` is as `error` gives it."""

    def set_unknown_finish(self, reply: Json) -> None: ...

    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]: ...

    def limit_headers(self, statuses: Iterable[LimitStatus]) -> dict[str, str]:
        return {}


class Part(Protocol):
    def read(self) -> str | Attachment: ...


class TextPart(msgspec.Struct, tag="text", gc=False):
    text: str

    def read(self) -> str:
        return self.text


def message(role: Role, content: str | Sequence[Part]) -> Message:
    return Message(role, content) if isinstance(content, str) else Message.of(role, [part.read() for part in content])


def read_call(name: str, arguments: str, call_id: str | None) -> ToolCall:
    return ToolCall(name, decode(_ARGUMENTS, arguments.encode()), call_id)


def written_arguments(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else msgspec.json.encode(call.arguments).decode()


def result(text: str, call_id: str | None, name: str = "") -> Message:
    return Message("tool", text, tool_calls=(ToolCall(name, id=call_id),))


def with_results_matched(messages: list[Message]) -> list[Message]:
    """Each call must be answered at once and in order, by its id or else its name."""
    waiting: list[ToolCall] = []
    for at, each in enumerate(messages):
        if each.role == "tool":
            named, call = each.tool_calls[0], waiting.pop(0) if waiting else None
            if call is None or (named.id != call.id if named.id else named.name != call.name):
                raise RejectedError("bad_request", "A tool result does not answer the call before it.")
            messages[at] = msgspec.structs.replace(each, tool_calls=(call,))
        elif waiting:
            break
        elif each.tool_calls:
            waiting = list(each.tool_calls)
    if waiting:
        raise RejectedError("bad_request", "A tool call has no result.")
    return messages


def attachment(media_type: str, data: str) -> Attachment:
    if media_type not in get_args(MediaType):
        raise RejectedError("bad_request", f"Unsupported media type {media_type[:40]!r}.")
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise RejectedError("bad_request", "An attachment is not valid base64.") from None
    return Attachment(cast(MediaType, media_type), hashlib.sha256(content).hexdigest(), len(content))


def attachment_at(data_url: str) -> Attachment:
    start, _, data = data_url.partition(";base64,")
    return attachment(start.removeprefix("data:"), data)


def listed_logprobs(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """As OpenAI and Ollama write them."""

    def entry(token: str, logprob: float) -> Json:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    return [entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]} for each in tokens]


def decode(decoder: msgspec.json.Decoder[Body], body: bytes) -> Body:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RejectedError("bad_request", f"Invalid request body: {error}") from None


def rfc3339(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def duration(seconds: float) -> str:
    """As Go prints one: 20ms, 1.5s, 6m0s."""
    milliseconds = max(round(seconds * 1000), 1)
    if milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
