"""What every format provides, and the pieces that several share."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import Completion, ErrorKind, Prompt, RejectedError, Request
from panelrun.simulator.limits import LimitStatus

Json = dict[str, Any]
Role = Literal["system", "user", "assistant"]
Body = TypeVar("Body")


class Format(Protocol):
    answer_key: str
    usage_keys: tuple[str, ...] = ("usage",)
    counts_cache_reads: bool = True
    counts_cache_writes: bool = True
    request_id_header: str | None = "x-request-id"

    def read(self, request: Request) -> Prompt: ...

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json: ...

    def set_unknown_finish(self, reply: Json) -> None: ...

    def error(self, kind: ErrorKind, message: str) -> tuple[int, Json]: ...

    def limit_headers(self, statuses: Iterable[LimitStatus]) -> dict[str, str]:
        return {}


class Part(msgspec.Struct, gc=False):
    text: str


def joined(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def decode(decoder: msgspec.json.Decoder[Body], body: bytes) -> Body:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RejectedError("bad_request", f"Invalid request body: {error}") from None


def refuse_streaming(stream: bool) -> None:
    if stream:
        raise RejectedError("bad_request", "The simulator does not stream; send stream: false.")


def rfc3339(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def duration(seconds: float) -> str:
    """As Go prints one: 20ms, 1.5s, 6m0s."""
    milliseconds = max(round(seconds * 1000), 1)
    if milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
