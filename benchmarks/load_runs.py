"""Puts one load through panelrun or a peer, and keeps what the simulated provider saw."""

import json
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.nginx import nginx
from benchmarks.workload import INSPECT, PANELRUN, SCRIPT, Timing, provider, timed, write_study
from panelrun.simulator.config import Price
from panelrun.simulator.ledger import Ledger, LoggedRequest
from panelrun.simulator.process import Simulator

PRICE = Price(15, 75)
PEERS = {"Inspect": INSPECT, "script": SCRIPT}
STOPPED = 3  # panelrun's exit status when the same command resumes
MOST_BILLS = 3
_PRESET_APIS = {"anthropic": "anthropic", "openai": "openai-chat", None: "openai-chat"}


@dataclass(frozen=True, kw_only=True)
class Load:
    """A study, a provider's behaviour, and the target for the two together. Times are real seconds."""

    name: str
    title: str
    target: str
    judge: "Callable[[Outcome], tuple[str, bool]]"  # the figure, and whether the target is met
    server: dict[str, Any]  # the simulator's settings
    items: int
    samples: int = 1
    prompt_bytes: int = 2000
    max_tokens: int = 2000
    cap: float = 100_000
    preset: str | None = None  # None: a server that panelrun knows nothing of
    endpoint: dict[str, Any] = field(default_factory=dict)
    scale: float = 1.0  # `server` and `nginx_timeout` hold the load's times multiplied by this
    nginx_timeout: float | None = None
    smoke_first: bool = False
    enters_bills: bool = False  # each time that the run stops
    slow_judge: bool = False  # a second stage, which the provider holds back until the first is done
    measures_memory: tuple[str, ...] = ()  # of these commands
    is_cpu_bound: bool = False  # then nothing runs beside it
    patience: float = 300  # the client is killed after this long
    peers: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the concurrencies to try for each
    beats: tuple[str, float] | None = None  # also part of the target: so many times as fast as that peer

    @property
    def calls(self) -> int:
        return self.items * self.samples * (2 if self.slow_judge else 1)


@dataclass
class Outcome:
    """What came of one client's try at a load."""

    load: Load
    client: str
    concurrency: int | None  # that a peer was told
    folder: Path
    started_at: float = 0.0
    timings: dict[str, Timing] = field(default_factory=dict)  # by command
    timeline: list[tuple[float, Ledger]] = field(default_factory=list)  # seconds from the start
    stops: list[Ledger] = field(default_factory=list)  # at each bill entered
    requests: list[LoggedRequest] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    answered: int = 0
    failed: int = 0

    @property
    def is_complete(self) -> bool:
        return self.answered == self.load.calls and not any(timing.status for timing in self.timings.values())

    @property
    def seconds(self) -> float:
        """From the first request to the last reply, in the load's own time; the whole process if CPU-bound."""
        if self.load.is_cpu_bound or not self.requests or not self.ledger.last_reply_at:
            return self.timings["run"].seconds
        return (self.ledger.last_reply_at - self.requests[0].at) / self.load.scale


class LoadRun:
    """One client at work on one load, against a simulator of its own."""

    def __init__(self, load: Load, client: str, concurrency: int | None, folder: Path) -> None:
        self._load, self._folder = load, folder
        self._outcome = Outcome(load, client, concurrency, folder)
        self._server: Simulator = provider(price=PRICE, log=None if load.is_cpu_bound else "digests", **load.server)
        self.is_under_way = threading.Event()

    def measure(self) -> Outcome:
        load, outcome = self._load, self._outcome
        with ExitStack() as stack:
            stack.callback(self.is_under_way.set)
            self._folder.mkdir(parents=True)
            origin = stack.enter_context(self._server).url
            if load.nginx_timeout:
                origin = stack.enter_context(nginx(origin, load.nginx_timeout, self._folder))
            study = self._write_study(f"{origin}/v1")
            if outcome.client == "panelrun":
                self._run_panelrun(study)
            else:
                self._run_peer(f"{origin}/v1")
            outcome.ledger = self._server.ledger()
            if not load.is_cpu_bound:
                outcome.requests = [each for each in self._server.requests() if each.at >= outcome.started_at]
        outcome.answered = min(outcome.answered, outcome.ledger.delivered)
        return outcome

    def _write_study(self, base_url: str) -> Path:
        load = self._load
        path = write_study(self._folder, base_url, load.items, samples=load.samples, prompt_bytes=load.prompt_bytes)
        study = json.loads(path.read_text())
        study["budget"]["max_usd"], study["settings"]["max_tokens"] = load.cap, load.max_tokens
        study["endpoints"]["lab"] |= {"api": _PRESET_APIS[load.preset], **load.endpoint}
        if load.preset:
            study["endpoints"]["lab"]["preset"] = load.preset
        study["models"]["m0"]["price"] = {"input": PRICE.input, "output": PRICE.output}
        if load.slow_judge:
            study["models"]["judge"] = study["models"]["m0"] | {"id": "judge"}
            study["stages"]["write"] = study["stages"]["ask"] | {"models": ["m0"]}
            del study["stages"]["write"]["parse"]
            judging = {"from": "write", "models": ["judge"], "prompt": {"user": "Rate this.\n\n{{ parent.text }}"}}
            study["stages"]["ask"] = judging | {"parse": study["stages"]["ask"]["parse"]}
        path.write_text(json.dumps(study))
        return path

    def _run_panelrun(self, study: Path) -> None:
        load, outcome, run = self._load, self._outcome, self._folder / "run"
        if load.smoke_first:
            self._command("smoke", [*PANELRUN, "smoke", study])
        outcome.started_at = time.time()
        while self._command("run", [*PANELRUN, "run", study, "--out", run]) == STOPPED:
            if not load.enters_bills or len(outcome.stops) == MOST_BILLS:
                break
            outcome.stops.append(ledger := self._server.ledger())
            if self._command("bill", [*PANELRUN, "bill", run, "--usd", f"{ledger.billed / 1e9:.9f}"]):
                break
        for name, options in (("analyze", []), ("export", ["--to", self._folder / "table.csv"])):
            if name in load.measures_memory:
                self._command(name, [*PANELRUN, name, run, *options])
        status = subprocess.run([*PANELRUN, "status", run, "--json"], capture_output=True)
        stages = json.loads(status.stdout)["calls"] if status.returncode == 0 else {}
        counts = [statuses for models in stages.values() for statuses in models.values()]
        outcome.answered, outcome.failed = (sum(each.get(name, 0) for each in counts) for name in ("ok", "failed"))

    def _run_peer(self, base_url: str) -> None:
        load, outcome = self._load, self._outcome
        outcome.started_at, outcome.answered = time.time(), load.calls  # a peer that gives a call up exits with 1
        files = [self._folder / "items.csv", self._folder / "out"]
        settings = [outcome.concurrency, load.max_tokens, load.samples]
        self._command("run", [*PEERS[outcome.client], base_url, *files, *settings])

    def _command(self, name: str, command: Sequence[object]) -> int:
        with (self._folder / "output.txt").open("ab") as output:
            watch = name in self._load.measures_memory
            timing = timed(command, expect=None, watch=watch, output=output, goes_on=self._goes_on)
        self._outcome.timings[name] = timing
        return timing.status

    def _goes_on(self) -> bool:
        load, outcome, ledger = self._load, self._outcome, self._server.ledger()
        if ledger.requests:
            self.is_under_way.set()
        if not outcome.started_at:  # a smoke
            return True
        outcome.timeline.append((seconds := time.time() - outcome.started_at, ledger))
        if load.slow_judge and "m0" in ledger.models and ledger.models["m0"].delivered >= load.calls / 2:
            self._server.configure(models={"judge": {"slots": None, "latency": 0.05}})
        return seconds < load.patience
