"""The fastest peer that can resume: the OpenAI SDK on aiohttp, a semaphore and a JSON Lines file.

Usage: openai_script.py BASE_URL ITEMS OUT CONCURRENCY MAX_TOKENS SAMPLES
"""

import asyncio
import csv
import json
import resource
import sys
from pathlib import Path

import uvloop
from openai import AsyncOpenAI, DefaultAioHttpClient


async def collect(base_url: str, items: Path, out: Path, concurrency: int, max_tokens: int, samples: int) -> None:
    done = {json.loads(line)["id"] for line in out.read_text().splitlines()} if out.exists() else set()
    slots = asyncio.Semaphore(concurrency)
    client = AsyncOpenAI(base_url=base_url, api_key="none", max_retries=1000, http_client=DefaultAioHttpClient())
    async with client:
        with items.open(newline="") as rows, out.open("a") as replies:

            async def ask(call: str, text: str) -> None:
                try:
                    messages = [{"role": "user", "content": text}]
                    reply = await client.chat.completions.create(model="m0", messages=messages, max_tokens=max_tokens)
                    replies.write(json.dumps({"id": call, "text": reply.choices[0].message.content}) + "\n")
                finally:
                    slots.release()

            async with asyncio.TaskGroup() as tasks:
                for item in csv.DictReader(rows):
                    for sample in range(samples):
                        if (call := f"{item['id']} {sample}") not in done:
                            await slots.acquire()
                            tasks.create_task(ask(call, item["text"]))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    uvloop.run(collect(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:])))
