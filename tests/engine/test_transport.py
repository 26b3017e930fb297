"""The HTTP transport against loopback servers that answer in every legal way, and in some that are not."""

import asyncio
import base64
import gzip
import os
import socket
import struct
import threading
import time
import zlib
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import uvloop

from panelrun.providers.steps import HttpRequest, StepError
from panelrun.workers.keys import Secrets
from panelrun.workers.transport import MAX_REPLY_BYTES, CutShort, Transport, start_steps
from tests.engine.relay import Relay

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def sized(body, headers=b"", start=OK):
    return start + headers + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def post(url):
    return httpx.Request("POST", url, stream=httpx.ByteStream(b"{}"))


class Server:
    """Writes the next of `answers` to each request, and the last again. None resets the connection."""

    def __init__(self, *answers, close=False):
        self.answers, self.close, self.requests, self.writers = answers, close, [], []

    async def _serve(self, reader, writer):
        self.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                self.requests.append(head := await reader.readuntil(b"\r\n\r\n"))
                await reader.readexactly(2 if head.startswith(b"POST") else 0)
                if (answer := self.answers[min(len(self.requests), len(self.answers)) - 1]) is None:
                    linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    break
                writer.write(answer)
                if self.close:
                    await asyncio.sleep(0.01)
                    break
        writer.close()

    @asynccontextmanager
    async def transport(self, deadline_s=20, use_proxy=False):
        async with await asyncio.start_server(self._serve, "127.0.0.1", 0) as server:
            self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self.url = f"http://{self.address}/v1"
            async with Transport(deadline_s, use_proxy=use_proxy) as transport:
                yield transport

    def bodies(self, requests=1, deadline_s=20):
        async def ask():
            async with self.transport(deadline_s) as transport:
                return [(await transport.fetch(post(self.url)))[1] for _ in range(requests)]

        return uvloop.run(ask())


@pytest.fixture
def closed_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/"


@pytest.fixture
def setenv(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


FRAMINGS = {
    "length": (sized(b"hello"), False, 1),
    "chunks": (CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", False, 1),
    "padded chunk size": (CHUNKED + b"5 \r\nhello\r\n0\r\n\r\n", False, 1),
    "early hints": (b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + sized(b"hello"), False, 1),
    "bare line feeds": (sized(b"hello").replace(b"\r", b""), False, 1),
    "folded header": (sized(b"hello", b"X: a\r\n b\r\n"), False, 1),
    "odd bytes in a header": (sized(b"hello", b"X: a\x01\xffb\r\n"), False, 1),
    "long header": (sized(b"hello", b"X: %b\r\n" % (b"a" * 20000)), False, 1),
    "unannounced gzip": (sized(gzip.compress(b"hello")), False, 1),
    "deflate": (sized(zlib.compress(b"hello"), b"Content-Encoding: deflate\r\n"), False, 1),
    "close": (sized(b"hello", b"Connection: close\r\n"), True, 2),
    "no length": (b"HTTP/1.0 200 OK\r\n\r\nhello", True, 2),
    "many headers": (sized(b"hello", b"X: a\r\n" * 200), False, 1),
    "stray bytes": (sized(b"hello") + b"junk\r\n", False, 2),
    "last chunk twice": (CHUNKED + b"5\r\nhello\r\n" + b"0\r\n\r\n" * 2, False, 2),
    "two answers": (sized(b"hello") + sized(b"stray"), False, 2),
}


@pytest.mark.parametrize(("answer", "close", "connections"), FRAMINGS.values(), ids=FRAMINGS)
def test_each_framing_gives_the_whole_body_and_only_a_clean_connection_is_reused(answer, close, connections):
    server = Server(answer, close=close)
    assert (server.bodies(2), len(server.writers)) == ([b"hello"] * 2, connections)


@pytest.mark.parametrize(
    ("answer", "reason", "kept"),
    [
        (b"", "connection_lost", b""),
        (None, "connection_lost", b""),
        (OK + b"Content-Length: 9\r\n\r\nhalf", "connection_lost", b"half"),
        (CHUNKED + b"4\r\nhalf\r\n", "connection_lost", b"half"),
        (b"SSH-2.0\r\n", "not_http", b""),
        (CHUNKED + b"4\r\nhalf\r\nzz\r\n", "not_http", b"half"),
        (CHUNKED + b"zz\r\n", "not_http", b""),
    ],
)
def test_a_request_that_left_is_never_reported_as_unsent(answer, reason, kept):
    with pytest.raises(CutShort) as caught:
        Server(answer, close=True).bodies()
    assert (caught.value.reason, caught.value.body) == (reason, kept)


@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_reset_is_not_the_end_of_a_body_that_states_no_length(pause):
    def serve(listener):
        with listener.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(OK + b"\r\nhalf")
            time.sleep(pause)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def ask(listener):
        async with Transport(20, use_proxy=False) as transport:
            asked = asyncio.create_task(transport.fetch(post(f"http://127.0.0.1:{listener.getsockname()[1]}/")))
            await asyncio.sleep(0.05)
            server = threading.Thread(target=serve, args=(listener,))
            server.start()
            if not pause:
                server.join()  # so that the data and the reset are met together
            await asked

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(CutShort) as caught:
        uvloop.run(ask(listener))
    assert (caught.value.reason, caught.value.body) == ("connection_lost", b"half")


def test_a_connection_that_we_asked_to_close_is_not_reused_although_it_stays_open():
    server = Server(sized(b"hello"))

    async def ask():
        async with server.transport() as transport:
            request = post(server.url)
            request.headers["connection"] = "close"
            return [(await transport.fetch(request))[1] for _ in range(2)]

    assert (uvloop.run(ask()), len(server.writers)) == ([b"hello"] * 2, 2)


def test_a_post_that_is_dropped_on_a_reused_connection_is_not_sent_again():
    server = Server(sized(b"hello"), None, sized(b"again"))
    with pytest.raises(CutShort):
        server.bodies(2)
    assert (len(server.requests), len(server.writers)) == (2, 1)


@pytest.mark.parametrize("answer", [b"", CHUNKED + b"4\r\nhalf\r\n"])
def test_the_deadline_covers_the_headers_and_the_body(answer):
    with pytest.raises(CutShort) as caught:
        Server(answer).bodies(deadline_s=0.5)
    assert caught.value.reason == "timeout"


def test_an_answer_that_came_while_the_loop_stood_still_is_read_before_the_deadline_fires():
    server = Server(b"")

    async def ask():
        async with server.transport(deadline_s=0.4) as transport:
            asked = asyncio.create_task(transport.fetch(post(server.url)))
            while not server.requests:
                await asyncio.sleep(0.001)
            server.writers[0].write(sized(bytes(MAX_REPLY_BYTES)))
            time.sleep(0.7)
            return len((await asked)[1])

    assert uvloop.run(ask()) == MAX_REPLY_BYTES


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_body_may_reach_the_size_limit_but_not_pass_it(pack):
    assert len(Server(sized(pack(bytes(MAX_REPLY_BYTES)))).bodies()[0]) == MAX_REPLY_BYTES
    with pytest.raises(CutShort) as caught:
        Server(sized(pack(bytes(MAX_REPLY_BYTES + 1)))).bodies()
    assert caught.value.reason == "reply_too_large"
    assert len(caught.value.body) < MAX_REPLY_BYTES / 4


def test_a_refused_connection_and_a_stalled_or_failed_handshake_are_unsent(closed_url):
    async def ask():
        with socket.create_server(("127.0.0.1", 0)) as silent, Relay(0) as plain:
            stalled = f"https://127.0.0.1:{silent.getsockname()[1]}/"
            async with Transport(0.6, use_proxy=False) as transport:
                for url in (closed_url, stalled, plain.url.replace("http", "https")):
                    with pytest.raises(httpx.ConnectError):
                        await transport.fetch(post(url))

    uvloop.run(ask())


@pytest.mark.parametrize("answer", [sized(b"", start=b"HTTP/1.1 407 No\r\n"), None, b"SSH-2.0\r\n"])
def test_a_failed_tunnel_is_unsent_and_the_proxy_gets_only_its_own_password(setenv, closed_url, answer):
    proxy = Server(answer)

    async def ask():
        async with proxy.transport(use_proxy=True) as transport:
            setenv("ALL_PROXY", f"me:hunter%402@{proxy.address}")
            request = post(closed_url.replace("http", "https"))
            request.headers["authorization"] = "Bearer the-key"
            await transport.fetch(request)

    with pytest.raises(httpx.ConnectError) as caught:
        uvloop.run(ask())
    assert "hunter" not in str(caught.value)
    [request] = proxy.requests
    assert request.startswith(b"CONNECT ") and base64.b64encode(b"me:hunter@2") in request
    assert b"the-key" not in request


@pytest.mark.parametrize("spoil", [lambda writer: writer.close(), lambda writer: writer.write(sized(b"stray"))])
def test_a_connection_that_was_closed_or_spoken_on_while_idle_is_passed_over(spoil):
    server = Server(sized(b"hello"))

    async def ask():
        async with server.transport() as transport:
            await transport.fetch(post(server.url))
            spoil(server.writers[0])
            await asyncio.sleep(0.02)
            return (await transport.fetch(post(server.url)))[1]

    assert (uvloop.run(ask()), len(server.requests), len(server.writers)) == (b"hello", 2, 2)


def test_a_plain_request_through_a_proxy_names_its_whole_address(setenv, closed_url):
    proxy = Server(sized(b"hello"))

    async def ask():
        async with proxy.transport(use_proxy=True) as transport:
            setenv("HTTP_PROXY", f"me:secret@{proxy.address}")
            return [(await transport.fetch(post(f"{closed_url}v1?a=b")))[1] for _ in range(2)]

    assert uvloop.run(ask()) == [b"hello"] * 2 and len(proxy.writers) == 1
    for request in proxy.requests:
        assert request.startswith(f"POST {closed_url}v1?a=b HTTP/1.1\r\n".encode())
        assert base64.b64encode(b"me:secret") in request and f"Host: {closed_url[7:-1]}".encode() in request


def test_an_answer_that_comes_before_a_large_request_is_out_is_kept_and_ends_the_connection():
    server = Server(sized(b"too large", start=b"HTTP/1.1 413 No\r\n"))

    async def ask():
        async with server.transport() as transport:
            large = httpx.Request("POST", server.url, stream=httpx.ByteStream(bytes(64 << 20)))
            return [(await transport.fetch(request))[1] for request in (large, post(server.url))]

    assert (uvloop.run(ask()), len(server.writers)) == ([b"too large"] * 2, 2)


@pytest.mark.parametrize("answer", [b"", CHUNKED + b"4\r\nhalf\r\n"])
def test_silence_ends_a_request_before_its_deadline(answer):
    server = Server(answer)

    async def ask():
        async with server.transport(), Transport(60, use_proxy=False, silence_s=0.2) as transport:
            await transport.fetch(post(server.url))

    with pytest.raises(CutShort, match=r"silent for 0\.2 s"):
        uvloop.run(ask())


def test_no_redirect_is_followed_and_no_cookie_kept(setenv):
    server = Server(sized(b"moved", b"Location: /other\r\nSet-Cookie: a=b\r\n", b"HTTP/1.1 307 Moved\r\n"))

    async def ask():
        async with server.transport(use_proxy=True) as transport:
            setenv("HTTP_PROXY", server.address)
            url = "http://models.invalid/v1"  # a name, since no jar keeps the cookies of a bare address
            return [(await transport.fetch(post(url)))[0].status_code for _ in range(2)]

    assert uvloop.run(ask()) == [307, 307]
    assert server.requests == [server.requests[0]] * 2


def test_a_body_streams_as_it_comes_on_a_socket_with_tcp_keep_alive():
    server = Server(CHUNKED + b"3\r\none\r\n")

    async def ask():
        async with server.transport() as transport:
            response = await transport.handle_async_request(post(server.url))
            chunks = response.aiter_bytes()
            assert await anext(chunks) == b"one"
            ours = response.stream._connection.transport.get_extra_info("socket")
            assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 30
            server.writers[0].write(b"3\r\ntwo\r\n0\r\n\r\n")
            assert [chunk async for chunk in chunks] == [b"two"]

    uvloop.run(ask())


def test_a_step_that_spends_is_in_doubt_only_if_it_left(setenv, closed_url):
    def failure(url):
        def steps():
            yield HttpRequest("POST", url, {}, b"{}", repeatable=False)

        with pytest.raises(StepError) as caught:
            start_steps(steps(), Secrets(), use_proxy=True).result()
        return caught.value

    with Relay(0, meddle=lambda *_: "drop") as dropping:
        assert failure(dropping.url).in_doubt
        assert not failure(closed_url).in_doubt
        setenv("ALL_PROXY", closed_url.replace("http", "socks5"))
        refused = failure(dropping.url)
        assert not refused.in_doubt and "socks5:// proxy is not supported" in str(refused)
        setenv("NO_PROXY", "127.0.0.1")
        assert failure(dropping.url).in_doubt
    assert len(dropping.seen) == 2


def test_the_pool_still_works_after_hundreds_of_calls_are_cancelled(lab):
    provider = lab.simulator(latency=0.2)
    url = httpx.URL(f"{provider.base_url()}/chat/completions")
    body = b'{"model":"m","messages":[{"role":"user","content":"Hello."}]}'

    async def ask():
        async with Transport(60, use_proxy=False) as transport:
            request = httpx.Request("POST", url, stream=httpx.ByteStream(body))
            doomed = [asyncio.create_task(transport.fetch(request)) for _ in range(200)]
            for task in doomed:
                await asyncio.sleep(0)
                task.cancel()
            return await asyncio.gather(*(transport.fetch(request) for _ in range(20)))

    assert [response.status_code for response, _ in uvloop.run(ask())] == [200] * 20
