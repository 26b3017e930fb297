"""The CPU time that the HTTP transport takes for a call, with 500 in flight."""

import asyncio
import time

import httpx
import uvloop

from benchmarks.workload import provider
from panelrun.interpreter import collecting_garbage_rarely
from panelrun.workers.transport import Transport

IN_FLIGHT, CALLS = 500, 5000
BODY = b'{"model":"m","messages":[{"role":"user","content":"%b"}]}' % (b"x" * 100)
HEADERS = httpx.Headers({"content-type": "application/json", "accept-encoding": "identity", "user-agent": "panelrun"})


async def cpu_seconds(url: httpx.URL) -> float:
    async def send(calls: int) -> None:
        for _ in range(calls):
            request = httpx.Request("POST", url, headers=HEADERS, stream=httpx.ByteStream(BODY))
            response, _ = await transport.fetch(request)
            assert response.status_code == 200

    async with Transport(60, use_proxy=False) as transport:
        await asyncio.gather(*(send(1) for _ in range(IN_FLIGHT)))  # opens the connections
        started = time.process_time()
        await asyncio.gather(*(send(CALLS // IN_FLIGHT) for _ in range(IN_FLIGHT)))
        return time.process_time() - started


if __name__ == "__main__":
    with provider() as server, collecting_garbage_rarely():
        for _ in range(3):
            seconds = uvloop.run(cpu_seconds(httpx.URL(f"{server.base_url()}/chat/completions")))
            print(f"{seconds / CALLS * 1e6:.0f} µs a call")
