"""What all wire formats share, and the way from a route to its format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar
from urllib.parse import urlsplit

import msgspec

from panelrun.providers.caching import cache_fields, mark_blocks, with_cuts
from panelrun.providers.conversations import check_attachments, check_tools, checked_prefill
from panelrun.providers.faults import read_error_in_success, read_http_error, request_id, unusable
from panelrun.providers.lenient_json import ShapeReader, read_json, valid_unicode
from panelrun.providers.model_rules import rules_for
from panelrun.providers.presets import quirks
from panelrun.providers.settings import settings_fields
from panelrun.providers.spellings import Fields, Spelling
from panelrun.providers.streams import Json, error_in, is_stream, read_events
from panelrun.providers.tools import ToolFormat
from panelrun.providers.wire import (
    ATTACHMENT_MARK,
    FORMATS,
    Attachment,
    CacheMarks,
    Fault,
    Message,
    RawPayload,
    Reply,
    Route,
    Settings,
    UnsupportedSettingError,
)

_Body = TypeVar("_Body", bound=msgspec.Struct)

_encode = msgspec.json.Encoder().encode
_read_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_MOST_REMEMBERED_SETTINGS = 4096
_LABELS = ("finish_reason", "reasoning", "served_model", "served_by", "fingerprint", "request_id")


class JsonFormat(ABC, Generic[_Body]):
    """A subclass adds its address, its spelling of settings, and its way of writing messages and reading a reply."""

    spelling: Spelling  # unless the route's preset has its own
    key_header: ClassVar[str | None] = None  # None: a bearer token
    api_headers: ClassVar[Mapping[str, str]] = {}
    reader: ShapeReader[_Body]
    assemble: Callable[[list[Json]], Json | None] | None = None  # one of `streams`; None: the API never streams
    tools: ClassVar[ToolFormat | None] = None

    def __init__(self, route: Route) -> None:
        self.route = route
        self.url = self.stream_url = self.address(self.path())
        self.spelling = quirks(route).spellings.get(route.api, self.spelling)
        limits = [self.spelling.stream_above, *(rule.stream_above for rule in rules_for(route))]
        self._stream_above = min(filter(None, limits), default=math.inf)
        self._settings_fields: dict[bytes, dict[str, Any]] = {}

    @abstractmethod
    def path(self) -> str:
        """Of a call, after the base URL."""

    @abstractmethod
    def conversation(self, messages: Sequence[Message]) -> dict[str, Any]:
        """The fields of the body that hold the model and the messages."""

    @abstractmethod
    def read(self, body: _Body, payload: RawPayload) -> Reply | Fault: ...

    def api_fields(self, settings: Settings) -> Fields:
        """What the API needs beyond the settings as spelt."""
        return {}

    def address(self, path: str) -> str:
        """A query in the base URL, such as Azure's api-version, stays at the end."""
        base = urlsplit(self.route.base_url)
        return base._replace(path=base.path.rstrip("/") + path, fragment="").geturl()

    def headers(self, key: str | None) -> dict[str, str]:
        preset = quirks(self.route)
        headers = {"content-type": "application/json", "accept": "application/json"}
        if key:
            name = preset.key_header or self.key_header
            headers[name or "authorization"] = key if name else f"Bearer {key}"
        return {**headers, **self.api_headers, **preset.headers}

    def encode(self, messages: Sequence[Message], settings: Settings, marks: CacheMarks | None = None) -> bytes:
        try:
            identity = _encode(settings)  # settings hold dicts, so they cannot be hashed themselves
            fields = self._settings_fields.get(identity)
            if fields is None:
                if len(self._settings_fields) >= _MOST_REMEMBERED_SETTINGS:
                    self._settings_fields.clear()
                own = {**self.api_fields(settings), **self._tool_fields(settings)}
                fields = settings_fields(self.route, self.spelling, settings, own)
                self._settings_fields[identity] = fields
            for message in messages:
                if message.parts:
                    check_attachments(self.route, self.spelling, message, settings)
            if marks:
                messages, fields = with_cuts(messages, marks.cuts), fields | cache_fields(self.route, marks)
            body = self.conversation(messages) | fields
            if messages and messages[-1].role == "assistant":
                prefill = checked_prefill(self.route, self.spelling, messages, settings)
                body |= prefill.in_body
                if prefill.in_message:
                    body["messages"][-1] = msgspec.to_builtins(body["messages"][-1]) | prefill.in_message
            return _encode(body)
        except UnicodeEncodeError:
            raise UnsupportedSettingError("prompt: it holds a lone surrogate, which is not text; remove it") from None

    def turns(
        self, messages: Sequence[Message], write: Callable[[Message], Any], *, all_of_them: bool = False
    ) -> list[Any]:
        """`write` is for a message in parts, or all of them. The rest are `{role, content}` as they stand."""
        turns: list[Any] = []
        for is_result, group in groupby(messages, _is_result):
            if is_result and self.tools:
                results = list(group)
                turns += self.tools.results([(each.tool_calls[0], each.content) for each in results])
                if results[-1].breakpoints:
                    mark_blocks(self.route, self.tools.result_blocks(turns[-1]), [-1])
                continue
            for each in group:
                if each.native:
                    turns += _read_items(each.native.items)
                else:
                    turns.append(write(each) if each.parts or all_of_them else each)
                    if each.breakpoints:
                        mark_blocks(self.route, turns[-1]["content"], each.breakpoints)
        return turns

    def _tool_fields(self, settings: Settings) -> Fields:
        if not (settings.tools or settings.tool_choice):
            return {}
        if self.tools is None:
            raise UnsupportedSettingError(f"tools: the {self.route.api} API has none; remove them for this model")
        check_tools(self.route, self.spelling, settings)
        return self.tools.offer(settings.tools, settings.tool_choice)

    def streams(self, most_output: int) -> bool:
        """Whether a live call streams. Only if it has to, as a stream takes many times the room of its reply."""
        is_wanted = most_output > self._stream_above if self.route.stream is None else self.route.stream
        return is_wanted and self.assemble is not None

    def streamed(self, end: bytes) -> bytes:
        return end[:-1] + b"," + _encode(self.spelling.stream)[1:] if self.spelling.stream else end

    def decode(self, payload: RawPayload) -> Reply | Fault:
        if not 200 <= payload.status < 300:
            return read_http_error(self.route, payload)
        try:
            body = self.reader.strictly(payload.body)
        except (ValueError, RecursionError):
            if self.assemble and is_stream(payload.body):
                return self._decode_stream(self.assemble, payload)
            return self._decode_leniently(read_json(payload.body), payload)
        return self._completed(self.read(body, payload), payload, payload.had_tools and read_json(payload.body))

    def _decode_stream(self, assemble: Callable[[list[Json]], Json | None], payload: RawPayload) -> Reply | Fault:
        try:
            events = read_events(payload.body)
            document = None if (error := error_in(events)) else assemble(events)
        except (ValueError, TypeError, LookupError, AttributeError):
            return unusable("malformed_reply", "the stream's events make no sense")
        if error:
            answer = read_error_in_success(self.route, payload, error, None)
            if isinstance(answer, Fault) and answer.is_overload:
                answer.billed = False  # as the first event, it stands for a 529
        elif document is None:
            return unusable("stream_cut", "the stream ended before the reply did")
        else:
            answer = self._decode_leniently(document, payload)
        if len(events) > 1 and (error or isinstance(answer, Fault)):
            answer.billed = True  # the model had begun
            if isinstance(answer, Fault) and answer.kind == "throttled":
                answer.kind = "transient"  # or it would be paid for again without end
        return answer

    def _decode_leniently(self, document: Any, payload: RawPayload) -> Reply | Fault:
        body = self.reader.leniently(document)
        if body is None:
            if not payload.body.strip():
                return unusable("blank_body", "the server sent nothing but white space")
            return unusable("unreadable_body", f"not a JSON object: {payload.body[:400].decode(errors='replace')}")
        answer = self._completed(self.read(body, payload), payload, document)
        if isinstance(answer, Reply):
            text = valid_unicode(answer.text)
            answer.invalid_unicode, answer.text = text != answer.text, text
            for name in _LABELS:
                if label := getattr(answer, name):
                    setattr(answer, name, valid_unicode(label))
        return answer

    def _completed(self, answer: Reply | Fault, payload: RawPayload, document: Any) -> Reply | Fault:
        if isinstance(answer, Reply):
            if payload.had_tools and self.tools:
                try:
                    self.tools.add_calls(answer, document)
                except (TypeError, LookupError, AttributeError, RecursionError):
                    return unusable("malformed_reply", "its tool calls make no sense", answer.usage)
            answer.request_id = request_id(payload) or answer.request_id
            usage = answer.usage
            made = answer.text or answer.tool_calls
            if usage and not usage.output and made and self.route.price.output and usage.stated_cost is None:
                answer.usage = None  # text was made, so this count is a placeholder and the bill is unknown
        return answer


@lru_cache(maxsize=1024)
def wire_format(route: Route) -> JsonFormat[Any]:
    kind: type[JsonFormat[Any]] = resolve_name(quirks(route).formats.get(route.api) or FORMATS[route.api])
    return kind(route)


def _is_result(message: Message) -> bool:
    return message.role == "tool"


def base64_of(attachment: Attachment, *, as_url: bool = False) -> msgspec.Raw:
    """A JSON string with a mark where the base64 belongs."""
    start = f"data:{attachment.media_type};base64," if as_url else ""
    return msgspec.Raw(ATTACHMENT_MARK.join((f'"{start}'.encode(), attachment.sha256.encode(), b'"')))


def file_name(attachment: Attachment) -> str:
    """For an API that requires one. The model may see it, so the file's own name could give an answer away."""
    return f"{attachment.sha256[:8]}.pdf"


def joined(texts: list[Any]) -> str | None:
    """None if any of the parts is not text: an answer with a hole in it is no answer."""
    try:
        return "".join(texts)
    except TypeError:
        return None


def leading_system(messages: Sequence[Message], api: str) -> tuple[str | None, Sequence[Message]]:
    """For an API that takes the system prompt apart from the turns."""
    system, turns = (
        (messages[0].content, messages[1:]) if messages and messages[0].role == "system" else (None, messages)
    )
    if any(turn.role == "system" for turn in turns):
        raise UnsupportedSettingError(f"prompt: the {api} API takes one system message, before all others; merge them")
    return system, turns
