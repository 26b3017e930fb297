"""Sending a handful of calls from this process, under a run's rules: reserve, store the intent, send, store, read."""

import asyncio
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from panelrun.broker.jobs import Call
from panelrun.errors import InputError
from panelrun.money import format_usd, to_usd
from panelrun.providers.wire import Route
from panelrun.runs.attempt_log import AttemptLog, Manifest
from panelrun.runs.ledger import Landed
from panelrun.scheduler.pace import Pace
from panelrun.storage.attempts import Outcome, RawRecord, raw_folder
from panelrun.storage.log import LogWriter
from panelrun.workers.keys import read_key
from panelrun.workers.model_client import ModelClient
from panelrun.workers.recorder import Recorder

AT_RISK_SHARE = 0.1  # of the cap: the most that may be in flight, and the most that may become unconfirmed
TICK_S = 0.01


class DirectSender:
    def __init__(self, attempt_log: AttemptLog, destinations: Mapping[str, Route], cap: int) -> None:
        self.stopped: str | None = None  # why nothing more is sent
        self._attempt_log, self._destinations, self._cap = attempt_log, destinations, cap
        self._log = f"scout-{secrets.token_hex(4)}"
        self._writer = LogWriter(attempt_log.store, raw_folder(self._log))
        self._pace = Pace()
        self._attempts = 0
        self._held: dict[str, int] = {}  # by attempt, until the ledger has its outcome
        self._unconfirmed_before = attempt_log.ledger.unconfirmed
        self._is_giving_up = threading.Event()

    def send(self, calls: Sequence[Call]) -> list[Landed]:
        """One attempt at each call, or at as many as go before `stopped` is set. Ctrl-C lets those in flight land."""
        before = len(self._attempt_log.landed)
        with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop of its own
            sending = thread.submit(asyncio.run, self._send_all(calls))
            while not sending.done():
                try:
                    wait([sending])
                except KeyboardInterrupt:
                    if self.stopped:
                        self._is_giving_up.set()
                    self.stopped = "interrupted"
        sending.result()
        return self._attempt_log.landed[before:]

    def rest(self, seconds: float) -> None:
        try:
            time.sleep(0 if self.stopped else max(seconds, 0))
        except KeyboardInterrupt:
            self.stopped = "interrupted"

    async def _send_all(self, calls: Sequence[Call]) -> None:
        recorder, simulated = Recorder(self._writer), self._attempt_log.manifest.simulated
        routes = {call.model: self._destinations[call.model] for call in calls}
        clients = {
            model: ModelClient("", route, read_key(route), simulated=simulated) for model, route in routes.items()
        }
        waiting, flying = list(calls), set[asyncio.Task[None]]()
        try:
            while (flying or (waiting and not self.stopped)) and not self._is_giving_up.is_set():
                for call in list(waiting):
                    if self._may_send(call):
                        waiting.remove(call)
                        flying.add(asyncio.create_task(self._attempt(self._hold(call), call, clients, recorder)))
                await asyncio.sleep(TICK_S)
                recorder.raise_if_broken()
                for task in [task for task in flying if task.done()]:
                    flying.remove(task)
                    task.result()
        finally:
            for task in flying:
                task.cancel()
            recorder.close()
            for client in clients.values():
                await client.close()

    def _may_send(self, call: Call) -> bool:
        ledger, held = self._attempt_log.ledger, sum(self._held.values())
        if self.stopped:
            return False
        if ledger.billed + ledger.unconfirmed + held + call.reserve > self._cap:
            if not self._held:
                self.stopped = no_room(self._cap, call.model, call.reserve)
            return False
        is_modest = not self._held or held + call.reserve <= AT_RISK_SHARE * self._cap
        return is_modest and self._pace.allows(self._destinations[call.model])

    def _hold(self, call: Call) -> str:
        self._attempts += 1
        attempt = f"{self._log}.{self._attempts}"
        self._held[attempt] = call.reserve
        self._pace.begin(self._destinations[call.model])
        self._pace.space(self._destinations[call.model], call)
        return attempt

    async def _attempt(self, attempt: str, call: Call, clients: Mapping[str, ModelClient], recorder: Recorder) -> None:
        client, outcome = clients[call.model], Outcome(attempt=attempt, at=0.0)
        await _durable(recorder, call.intent(attempt, 1, self._log, time.time()))
        self._pace.space(client.route, call)  # again, since storing may have been slow
        await client.send(call, outcome)
        outcome.at = time.time()
        await _durable(recorder, outcome)
        self._attempt_log.catch_up()
        self._pace.end(client.route)
        del self._held[attempt]
        self.stopped = self.stopped or self._alarm(attempt)

    def _alarm(self, attempt: str) -> str | None:
        landed = next(each for each in reversed(self._attempt_log.landed) if each.intent.attempt == attempt)
        if landed.billed > landed.intent.reserved:
            return (
                f"{landed.intent.model} billed {format_usd(to_usd(landed.billed))} for a call whose worst case was "
                f"{format_usd(to_usd(landed.intent.reserved))}, so the cap cannot be kept; check its price and its "
                "`max_billed_output`"
            )
        unconfirmed = self._attempt_log.ledger.unconfirmed - self._unconfirmed_before
        if unconfirmed > AT_RISK_SHARE * self._cap:
            return f"{format_usd(to_usd(unconfirmed))} is unconfirmed, over {AT_RISK_SHARE:.0%} of the cap"
        return None


def no_room(cap: int, model: str, reserve: int) -> str:
    return (
        f"the cap of {format_usd(to_usd(cap))} has no room for a call to {model}, whose worst case is "
        f"{format_usd(to_usd(reserve))}; raise it with --max-usd"
    )


@contextmanager
def destinations(manifest: Manifest, study_path: Path) -> Iterator[dict[str, Route]]:
    """Where each model's calls really go. A missing key is refused before any call."""
    if not manifest.simulated:
        for route in manifest.routes.values():
            read_key(route)
        yield manifest.routes
        return
    from panelrun.simulator.process import Simulator

    with Simulator(study_path=study_path, scenario=manifest.scenario) as simulator:
        yield simulator.in_place_of(manifest.routes)
        if error := simulator.ledger().script_error:
            raise InputError(error)


async def _durable(recorder: Recorder, record: RawRecord) -> None:
    stored = asyncio.Event()
    recorder.store([record], stored.set)
    await stored.wait()
