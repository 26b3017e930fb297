"""Every HTTP request to a provider: live calls, batches and catalogues. aiohttp carries them, as an httpx transport.

A failure is one of two kinds, and the difference is money. httpx.ConnectError means that the request never left, so
its reservation is freed. CutShort means that it may have been served.
"""

import asyncio
import os
import resource
import socket
import ssl
import threading
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
import uvloop
import yarl
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter

from panelrun.providers.steps import HttpRequest, StepError, Steps
from panelrun.providers.wire import CANNOT_CONNECT, Fault, RawPayload
from panelrun.storage.attempts import redact
from panelrun.workers.keys import Secrets

MAX_REPLY_BYTES = 16 << 20
MAX_HEADER_BYTES = 100 << 10
MOST_HEADERS = 1000
CONNECT_TIMEOUT_S = 10.0
# Common servers close an idle connection after 5 s. A request sent into that race would count as possibly billed.
REUSE_WITHIN_S = 4.0
STEP_DEADLINE_S, STEP_SILENCE_S = 3600.0, 300.0  # a batch's files can be large
OWN_FILES = 40  # for Redis, storage and the interpreter
# Gateways forget a connection that is silent for minutes while a model thinks. macOS calls the first TCP_KEEPALIVE.
_TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 5}

_READ_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, aiohttp.EofStream)
T = TypeVar("T")


class CutShort(httpx.ReadError):
    """The request may have been served, but no whole answer came."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.status: int | None = None
        self.body = b""


class Transport(httpx.AsyncBaseTransport):
    """A pool of connections. It keeps no cookie, sends no POST twice, and follows no redirect, so a key stays put.

    It uses aiohttp's connector, writer and parser directly: a `ClientSession` would add half to the CPU time of a call.
    """

    def __init__(
        self,
        deadline_s: float,
        *,
        use_proxy: bool,
        silence_s: float | None = None,
        max_bytes: int | None = MAX_REPLY_BYTES,
    ) -> None:
        # Connecting must run out of time first, or a request that never left would pass for one that timed out.
        connect_s = min(CONNECT_TIMEOUT_S, deadline_s / 2)
        self._timeout = aiohttp.ClientTimeout(total=deadline_s, connect=connect_s, sock_read=silence_s)
        self._deadline_s, self._use_proxy, self._max_bytes = deadline_s, use_proxy, max_bytes
        self._connector: _Connector | None = None
        self._latest: tuple[str, aiohttp.ClientRequest, str] | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Returns when the headers are here. The body streams, under the same deadline and the size limit."""
        assert isinstance(request.stream, httpx.ByteStream)
        url = str(request.url)
        if self._latest is None or self._latest[0] != url:
            self._latest = url, *_destination(request.url, self._use_proxy)
        (_, destination, target), loop = self._latest, asyncio.get_running_loop()
        self._connector, deadline = self._connector or _Connector(), loop.time() + self._deadline_s
        connection = await self._connector.connect(destination, [], self._timeout)
        protocol = connection.protocol
        assert isinstance(protocol, _Protocol)
        body = _Body(connection, loop.call_at(deadline, protocol.expire), self._timeout, self._max_bytes)
        try:
            headers, content = destination.headers.copy(), b"".join(request.stream)  # with Host and a proxy's password
            headers.update([(name.decode(), value.decode()) for name, value in request.headers.raw])
            if content or request.method != "GET":
                headers["Content-Length"] = str(len(content))
            protocol.expect_answer(self._timeout.sock_read)
            writer = StreamWriter(protocol, loop)
            await writer.write_headers(f"{request.method} {target} HTTP/1.1", headers)
            await writer.write(content, drain=False)  # a server may answer before it has read it all
            if not protocol.writing_paused:
                protocol.start_timeout()
            head, body.content = await protocol.read()
            while 100 <= head.code < 200 and head.code != httpx.codes.SWITCHING_PROTOCOLS:
                head, body.content = await protocol.read()
        except BaseException as error:
            await body.aclose()
            if isinstance(error, _READ_ERRORS):
                raise _cut_short(error, self._timeout) from None
            raise
        return httpx.Response(head.code, headers=head.raw_headers, stream=body)

    async def fetch(self, request: httpx.Request) -> tuple[httpx.Response, bytes]:
        """The response and its whole body. A CutShort holds as much of them as was read."""
        response, chunks = await self.handle_async_request(request), []
        assert isinstance(response.stream, _Body)
        try:
            async for chunk in response.stream:
                chunks.append(chunk)
            return response, _unzipped(b"".join(chunks), self._max_bytes)
        except CutShort as error:
            error.status = response.status_code
            error.body = b"".join(chunks[:1] if error.reason == "reply_too_large" else chunks)
            raise

    async def aclose(self) -> None:
        if self._connector:
            await self._connector.close()


class _Protocol(ResponseHandler):
    """When a packet does not parse, aiohttp drops a whole reply that it begins with, and leaves a body waiting."""

    _unparsed: bytes | None = None  # all that has come, until the headers are handed over

    def expect_answer(self, silence_s: float | None) -> None:
        self._unparsed = b""
        self.set_response_params(
            read_until_eof=True,
            auto_decompress=False,
            read_timeout=silence_s,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MOST_HEADERS,
        )

    def expire(self) -> None:
        self.set_exception(TimeoutError())

    def resume_writing(self) -> None:
        super().resume_writing()
        self.start_timeout()  # silence counts only once the request has gone out

    def data_received(self, data: bytes) -> None:
        if self._unparsed is not None:
            self._unparsed += data
        super().data_received(data)

    def feed_data(self, data: Any, size: int = 0) -> None:
        self._unparsed = None
        super().feed_data(data, size)

    def set_exception(self, exc: BaseException, *cause: Any) -> None:
        if isinstance(exc, HttpProcessingError) and (received := self._unparsed):
            self.expect_answer(self.read_timeout)
            self._unparsed = None
            for at in range(len(received)):  # byte by byte, the reply comes out before what follows it
                super().data_received(received[at : at + 1])
            if self.exception():
                return
        self._parser = None
        if self._payload is not None and not self._payload.is_eof() and not self._payload.exception():
            self._payload.set_exception(exc)
        super().set_exception(exc, *cause)


class _Connector(aiohttp.TCPConnector):
    """Nothing of a request is written until `connect` returns, so only its failures are a ConnectError."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=REUSE_WITHIN_S, socket_factory=_keep_alive_socket)
        self._factory = partial(_Protocol, loop=self._loop)  # type: ignore[assignment]

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        for _ in range(3):
            try:
                connection = await super().connect(*args, **kwargs)
            except aiohttp.ClientResponseError as error:  # whose text would show the proxy's password
                raise httpx.ConnectError(f"the proxy refused the tunnel: HTTP {error.status}") from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise httpx.ConnectError(_describe(getattr(error, "os_error", error))) from None
            transport, protocol = connection.transport, connection.protocol
            # What a server has said out of turn must never pass for this request's answer.
            if transport is not None and protocol is not None and not protocol.should_close:
                # Files are numbered from the lowest free, so this leaves half of them for calls in flight.
                opened = transport.get_extra_info("socket")
                if opened is None or opened.fileno() > spare_files() // 2:
                    protocol.force_close()  # after this request
                return connection
            connection.close()
        raise httpx.ConnectError("the server closed the connection, or spoke before it was asked")


class _Body(httpx.AsyncByteStream):
    """It holds the connection, which goes back to the pool only if all was written and all was read."""

    content: aiohttp.StreamReader | None = None

    def __init__(
        self, connection: Connection, timer: asyncio.TimerHandle, timeout: aiohttp.ClientTimeout, max_bytes: int | None
    ) -> None:
        self._connection, self._timer, self._timeout, self._max_bytes = connection, timer, timeout, max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self.content
        assert content is not None
        try:
            while not content.at_eof():
                chunk = await content.readany()
                if self._max_bytes and content.total_bytes > self._max_bytes:
                    raise CutShort("reply_too_large", f"the answer passed the limit of {self._max_bytes >> 20} MiB")
                yield chunk
        except _READ_ERRORS as error:
            raise _cut_short(error, self._timeout) from None
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._timer.cancel()
        transport = self._connection.transport
        if self.content is not None and self.content.at_eof() and transport and not transport.get_write_buffer_size():
            self._connection.release()
        else:
            self._connection.close()


def start_steps(
    steps: Steps[T], secrets: Secrets, *, use_proxy: bool, may_spend: Callable[[], bool] | None = None
) -> Future[T]:
    """Carry out an exchange of several requests, such as submitting a batch, in a thread that no exit waits for.

    It fails with StepError, which says whether a step that spends money may have taken effect.
    """
    future = Future[T]()

    def run() -> None:
        try:
            step = next(steps)
            while True:
                if may_spend and not step.repeatable and not may_spend():
                    raise StepError(Fault("transient", "not_submitted", "the scheduler had fallen silent"))
                step = steps.send(uvloop.run(_send_step(step, secrets, use_proxy)))
        except StopIteration as finished:
            future.set_result(finished.value)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def _send_step(step: HttpRequest, secrets: Secrets, use_proxy: bool) -> RawPayload:
    """On a new connection, since a stale one would leave a batch in doubt."""
    headers = {"accept-encoding": "gzip", "user-agent": "panelrun", **step.headers, **secrets.headers}
    try:
        request = httpx.Request(step.method, step.url, headers=headers, stream=httpx.ByteStream(step.body))
        async with Transport(STEP_DEADLINE_S, use_proxy=use_proxy, silence_s=STEP_SILENCE_S, max_bytes=None) as pool:
            response, body = await pool.fetch(request)
    except (httpx.ConnectError, httpx.InvalidURL, CutShort) as error:
        has_left, detail = isinstance(error, CutShort), redact(str(error).encode(), secrets.values).decode()
        fault = Fault("transient", "connection_lost" if has_left else CANNOT_CONNECT, detail)
        raise StepError(fault, in_doubt=has_left and not step.repeatable) from None
    return RawPayload(
        response.status_code, dict(response.headers), body if response.is_success else redact(body, secrets.values)
    )


@cache
def spare_files() -> int:
    """How many connections this process may open, once its limit is raised as far as it goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return (wanted if soft == resource.RLIM_INFINITY else soft) - OWN_FILES


def _destination(url: httpx.URL, use_proxy: bool) -> tuple[aiohttp.ClientRequest, str]:
    """What to connect to, and the target for the request line.

    aiohttp's own `trust_env` ignores ALL_PROXY, reads ~/.netrc, and costs two trips to a thread for each request.
    """
    proxies = getproxies() if use_proxy and not proxy_bypass(url.netloc.decode()) else {}
    named = proxies.get(url.scheme) or proxies.get("all")
    try:
        proxy = yarl.URL(named if "://" in named else f"http://{named}") if named else None
    except ValueError:
        raise httpx.ConnectError("the proxy variable does not hold a valid address") from None
    if proxy and proxy.scheme not in ("http", "https"):
        raise httpx.ConnectError(f"a {proxy.scheme}:// proxy is not supported; use http:// or https://")
    try:
        address, is_tls = yarl.URL(str(url), encoded=True).with_user(None), url.scheme == "https"
        needs_trust = is_tls or (proxy and proxy.scheme == "https")
        trust = _trust(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR")) if needs_trust else True
        destination = aiohttp.ClientRequest("GET", address, loop=asyncio.get_running_loop(), proxy=proxy, ssl=trust)
    except (OSError, ValueError) as error:
        raise httpx.ConnectError(_describe(error)) from None
    return destination, str(destination.url) if proxy and not is_tls else address.raw_path_qs


@cache
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # which reads both variables itself


def _keep_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEP_ALIVE.items():
        with suppress(AttributeError, OSError):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def _cut_short(error: Exception, timeout: aiohttp.ClientTimeout) -> CutShort:
    if isinstance(error, aiohttp.SocketTimeoutError):
        return CutShort("timeout", f"the server was silent for {timeout.sock_read:g} s")
    if isinstance(error, TimeoutError):
        return CutShort("timeout", f"no whole answer within {timeout.total:g} s")
    # aiohttp's full messages quote part of the answer, where half a key would escape redaction.
    if isinstance(error, HttpProcessingError):
        return CutShort("not_http", f"the answer is not valid HTTP: {error.message.partition(':')[0][:100]}")
    cause = getattr(error, "strerror", None) or type(error).__name__
    return CutShort("connection_lost", f"the connection closed before a whole answer came: {cause}")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300].removesuffix(": ")


def _unzipped(body: bytes, max_bytes: int | None) -> bytes:
    """A gateway may compress unasked, and not say so. Neither JSON nor HTML starts as gzip or zlib does."""
    if not body.startswith((b"\x1f\x8b", b"\x78\x01", b"\x78\x9c", b"\x78\xda")):
        return body
    unzipper = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        whole = unzipper.decompress(body, max_bytes or 0)
    except zlib.error:
        return body
    if not unzipper.eof:
        raise CutShort("reply_too_large", "the compressed answer is cut short, or passes the limit")
    return whole
