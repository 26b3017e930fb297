"""Every HTTP request to a provider: live calls, batches and catalogues. aiohttp carries them, as an httpx transport.

A failure is one of two kinds, and the difference is money. httpx.ConnectError means that the request never left, so
its reservation is freed. CutShort means that it may have been served.
"""

import asyncio
import threading
import time
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import aiohttp
import httpx
import uvloop
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter

from panelrun.providers.steps import HttpRequest, StepError, Steps
from panelrun.providers.wire import CANNOT_CONNECT, Fault, RawPayload
from panelrun.storage.attempts import redact
from panelrun.workers.connections import Connector, Deadline, Protocol, destination_of
from panelrun.workers.keys import Secrets

MAX_REPLY_BYTES = 16 << 20
STREAM_BYTES_PER_TOKEN = 2 << 10  # on top of that: each token may have an event to itself
SLICE_BYTES = 64 << 10
CONNECT_TIMEOUT_S = 10.0
STEP_DEADLINE_S, STEP_SILENCE_S = 3600.0, 300.0  # a batch's files can be large

_READ_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, aiohttp.EofStream)
T = TypeVar("T")


class CutShort(httpx.ReadError):
    """The request may have been served, but no whole answer came."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.status: int | None = None
        self.headers: list[tuple[bytes, bytes]] = []
        self.body = b""


class Upload(httpx.SyncByteStream):
    """A body in chunks that other requests may share. The list is emptied once they are written, to let go of them."""

    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = chunks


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
        self._timeout = aiohttp.ClientTimeout(connect=connect_s)
        self._deadline_s, self._silence_s, self._use_proxy = deadline_s, silence_s, use_proxy
        self._max_bytes = max_bytes
        self._connector: Connector | None = None
        self._latest: tuple[str, aiohttp.ClientRequest, str] | None = None

    async def handle_async_request(self, request: httpx.Request, more_bytes: int = 0) -> httpx.Response:
        """Returns when the headers are here. The body streams, under the same deadline and the size limit."""
        chunks = request.stream.chunks if isinstance(request.stream, Upload) else [request.read()]
        url = str(request.url)
        if self._latest is None or self._latest[0] != url:
            self._latest = url, *destination_of(request.url, self._use_proxy)
        (_, destination, target), loop = self._latest, asyncio.get_running_loop()
        self._connector, ends_at = self._connector or Connector(), time.monotonic() + self._deadline_s
        connection = await self._connector.connect(destination, [], self._timeout)
        protocol = connection.protocol
        assert isinstance(protocol, Protocol)
        protocol.expect_answer()
        deadline = Deadline(protocol, ends_at, self._deadline_s, self._silence_s)
        body = _Body(connection, deadline, self._max_bytes and self._max_bytes + more_bytes)
        try:
            headers, size = destination.headers.copy(), sum(map(len, chunks))  # with Host and a proxy's password
            headers.update([(name.decode(), value.decode()) for name, value in request.headers.raw])
            if size or request.method != "GET":
                headers["Content-Length"] = str(size)
            if headers.get("connection") == "close":
                protocol.force_close()  # after this request, whatever the server says
            writer = StreamWriter(protocol, loop)
            await writer.write_headers(f"{request.method} {target} HTTP/1.1", headers)
            # Neither way waits for the writing, since a server may answer before it has read it all.
            if size > SLICE_BYTES:
                body.writing = loop.create_task(_write_in_slices(writer, chunks))
            else:
                await writer.write(b"".join(chunks), drain=False)
                chunks.clear()
            head, body.content = await protocol.read()
            while 100 <= head.code < 200 and head.code != httpx.codes.SWITCHING_PROTOCOLS:
                head, body.content = await protocol.read()
        except BaseException as error:
            await body.aclose()
            if isinstance(error, _READ_ERRORS):
                raise _cut_short(error) from None
            raise
        return httpx.Response(head.code, headers=head.raw_headers, stream=body)

    async def fetch(self, request: httpx.Request, more_bytes: int = 0) -> tuple[httpx.Response, bytes]:
        """The response and its whole body. A CutShort holds as much of them as was read.

        `more_bytes` raises the limit on its size.
        """
        response, chunks = await self.handle_async_request(request, more_bytes), []
        assert isinstance(response.stream, _Body)
        try:
            async for chunk in response.stream:
                chunks.append(chunk)
            return response, _unzipped(b"".join(chunks), response.stream.max_bytes)
        except CutShort as error:
            error.status, error.headers = response.status_code, response.headers.raw
            error.body = b"".join(chunks[:1] if error.reason == "reply_too_large" else chunks)
            raise

    async def aclose(self) -> None:
        if self._connector:
            await self._connector.close()


async def _write_in_slices(writer: StreamWriter, chunks: list[bytes]) -> None:
    """As fast as the server takes it. Written at once, each request in flight would keep an encrypted copy."""
    with suppress(*_READ_ERRORS):  # the reader hears of it too
        if writer.transport:
            writer.transport.set_write_buffer_limits(SLICE_BYTES // 2)
        for chunk in chunks:
            for start in range(0, len(chunk), SLICE_BYTES):
                await writer.write(memoryview(chunk)[start : start + SLICE_BYTES], LIMIT=0)
        chunks.clear()


class _Body(httpx.AsyncByteStream):
    """It holds the connection, which goes back to the pool only if all was written and all was read."""

    content: aiohttp.StreamReader | None = None
    writing: "asyncio.Task[None] | None" = None

    def __init__(self, connection: Connection, deadline: Deadline, max_bytes: int | None) -> None:
        self._connection, self._deadline, self.max_bytes = connection, deadline, max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self.content
        assert content is not None
        try:
            while not content.at_eof():
                chunk = await content.readany()
                if self.max_bytes and content.total_bytes > self.max_bytes:
                    raise CutShort("reply_too_large", f"the answer passed the limit of {self.max_bytes >> 20} MiB")
                yield chunk
        except _READ_ERRORS as error:
            yield content._read_nowait(-1)  # aiohttp raises before it hands over what came just ahead
            raise _cut_short(error) from None
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._deadline.cancel()
        transport = self._connection.transport
        was_writing = self.writing and self.writing.cancel()
        is_written = not was_writing and transport and not transport.get_write_buffer_size()
        if is_written and self.content is not None and self.content.at_eof():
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


def _cut_short(error: Exception) -> CutShort:
    if isinstance(error, TimeoutError):
        return CutShort("timeout", str(error))
    # aiohttp's full messages quote part of the answer, where half a key would escape redaction.
    if isinstance(error, HttpProcessingError):
        return CutShort("not_http", f"the answer is not valid HTTP: {error.message.partition(':')[0][:100]}")
    cause = getattr(error, "strerror", None) or type(error).__name__
    return CutShort("connection_lost", f"the connection closed before a whole answer came: {cause}")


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
