"""Group commit: many records, one write and one sync. What cannot be stored is kept and tried again."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from panelrun.storage.attempts import RawRecord
from panelrun.storage.log import LogWriter
from panelrun.storage.store import pause_between_requests

log = logging.getLogger("panelrun.worker")

GATHER_S = 0.005
RETRY_S = 0.5


class Recorder:
    """Writes records to a run's log in groups, and calls back once each is durable."""

    def __init__(self, writer: LogWriter, pause_s: float = 0.0) -> None:
        self.is_failing = False
        self._writer = writer
        self._pause_s = pause_s
        self._records: list[RawRecord] = []
        self._callbacks: list[Callable[[], None]] = []
        self._arrived = asyncio.Event()
        self._task = asyncio.create_task(self._commit_forever())

    def store(self, records: Sequence[RawRecord], then: Callable[[], None]) -> None:
        """`then` is called once the records are durable."""
        self._records += records
        self._callbacks.append(then)
        self._arrived.set()

    def raise_if_broken(self) -> None:
        if self._task.done():
            self._task.result()

    def close(self) -> None:
        self._task.cancel()

    async def _commit_forever(self) -> None:
        started_at = time.monotonic()
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            records, callbacks, self._records, self._callbacks = self._records, self._callbacks, [], []
            written_at = time.monotonic()
            self._writer.add(records)
            await self._flush()
            for callback in callbacks:
                callback()
            await asyncio.sleep(GATHER_S)
            age_s = written_at - started_at
            while time.monotonic() < written_at + pause_between_requests(self._pause_s, age_s, len(self._records)):
                await asyncio.sleep(GATHER_S)

    async def _flush(self) -> None:
        while True:
            try:
                await asyncio.to_thread(self._writer.flush)
            except OSError as error:
                if not self.is_failing:
                    log.error(
                        "cannot write to the run (%s); holding its replies and sending nothing new",
                        error,
                        extra={"event": "storage_failing"},
                    )
                self.is_failing = True
                await asyncio.sleep(RETRY_S)
            else:
                self.is_failing = False
                return
