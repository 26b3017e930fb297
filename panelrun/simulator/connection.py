"""HTTP/1.1 with keep-alive, cheap enough to serve a benchmark, and able to misbehave on purpose."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import cast
from urllib.parse import unquote

import httptools

from panelrun.simulator.exchange import Request, Response

_STREAM_STEP_S = 0.5
_ENDLESS_CHUNK = b"10000\r\n" + b" " * 0x10000 + b"\r\n"


class Timers:
    """One timer for all that falls due in the same millisecond; a timer each would be a tenth of a request's cost."""

    def __init__(self) -> None:
        self._due: dict[int, list[Callable[[], None]]] = {}

    def set(self, seconds: float, action: Callable[[], None]) -> None:
        millisecond = int((time.monotonic() + seconds) * 1000)
        if (actions := self._due.get(millisecond)) is None:
            actions = self._due[millisecond] = []
            asyncio.get_running_loop().call_later(seconds + 0.001, self._fire, millisecond)
        actions.append(action)

    def _fire(self, millisecond: int) -> None:
        for action in self._due.pop(millisecond):
            action()


class Connection(asyncio.Protocol):
    """One client's HTTP connection."""

    def __init__(self, respond: Callable[[Request], Response], timers: Timers) -> None:
        self._respond = respond
        self._timers = timers
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._waiting: deque[tuple[Request, bool]] = deque()
        self._current: Response | None = None
        self._keep_alive = True
        self._writable = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # it refers back to this connection
        self._waiting.clear()
        self._end(hung_up=True)

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True

    def data_received(self, data: bytes) -> None:
        assert self._parser
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.write(_head(Response(400, b""), "content-length: 0"))
            self._transport.close()
        else:
            self._serve_waiting()

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        assert self._parser
        path, query = _split(self._target)
        request = Request(self._parser.get_method(), path, query, self._headers, b"".join(self._body))
        self._waiting.append((request, self._parser.should_keep_alive()))
        self._target, self._headers, self._body = b"", {}, []

    def _serve_waiting(self) -> None:
        while self._waiting and self._current is None:
            request, self._keep_alive = self._waiting.popleft()
            self._current = response = self._respond(request)
            if response.events is not None:
                self._transport.write(_head(response, "transfer-encoding: chunked"))
                self._stream(response, response.events, math.ceil(response.delay / _STREAM_STEP_S))
            elif response.delay:
                self._timers.set(response.delay, self._deliver_late)
            else:
                self._deliver(response)

    def _deliver_late(self) -> None:
        if self._current:
            self._deliver(self._current)
        if self._waiting:
            self._serve_waiting()

    def _deliver(self, response: Response) -> None:
        if self._transport.is_closing():
            return
        match response.delivery:
            case "whole":
                self._transport.write(_head(response, f"content-length: {len(response.body)}") + response.body)
                self._end()
            case "drop":
                self._transport.abort()
                self._end()
            case "drip":
                self._transport.write(_head(response, f"content-length: {len(response.body)}"))
                self._drip(response, 0)
            case "endless":
                self._transport.write(_head(response, "transfer-encoding: chunked"))
                self._pour()
            case "stall":
                pass  # until the client gives up

    def _stream(self, response: Response, events: list[bytes], steps: int) -> None:
        """Writes a share of the events now, and the rest in so many steps. A step with none writes a blank line."""
        if self._transport.is_closing():
            return
        share = len(events) // (steps + 1)
        self._transport.writelines([b"%x\r\n%b\r\n" % (len(event), event) for event in events[:share] or [b"\n"]])
        if steps:
            pause = response.delay / math.ceil(response.delay / _STREAM_STEP_S)
            self._timers.set(pause, lambda: self._stream(response, events[share:], steps - 1))
        elif response.delivery != "stall":
            if response.delivery == "drop":
                self._transport.close()
            else:
                self._transport.write(b"0\r\n\r\n")
            self._end()
            self._serve_waiting()

    def _drip(self, response: Response, sent: int) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(response.body[sent : sent + 1])
        if sent + 1 < len(response.body):
            self._timers.set(response.drip_seconds, lambda: self._drip(response, sent + 1))
        else:
            self._end()
            self._serve_waiting()

    def _pour(self) -> None:
        if self._transport.is_closing():
            return
        if self._writable:
            self._transport.write(_ENDLESS_CHUNK * 4)
        self._timers.set(0, self._pour)

    def _end(self, hung_up: bool = False) -> None:
        response, self._current = self._current, None
        if response and response.on_end:
            response.on_end(hung_up)
        if not self._keep_alive:
            self._transport.close()


@lru_cache(maxsize=1024)
def _split(target: bytes) -> tuple[str, str]:
    path, _, query = target.decode("latin-1").partition("?")
    return unquote(path), query


def _head(response: Response, framing: str) -> bytes:
    head = f"HTTP/1.1 {response.status} Simulated\r\n{framing}\r\n"
    if "content-type" not in response.headers:
        head += "content-type: application/json\r\n"
    for name, value in response.headers.items():
        head += f"{name}: {value}\r\n"
    return (head + "\r\n").encode()
