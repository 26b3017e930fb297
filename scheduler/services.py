"""The processes that a run needs beside its scheduler: a Redis, workers and, if it is simulated, a provider."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from panelrun.broker.address import shown_address
from panelrun.broker.jobs import Orders
from panelrun.broker.private import PrivateRedis
from panelrun.errors import InputError
from panelrun.providers.presets import origin
from panelrun.providers.wire import Route
from panelrun.scheduler.options import LOOPBACK, RunOptions
from panelrun.scheduler.worker_pool import WorkerPool

if TYPE_CHECKING:
    from panelrun.broker.jobs import Call


class Services:
    """They are started at once and waited for late, so that they get ready while the study is being checked."""

    def __init__(self, study_path: Path, location: str, routes: dict[str, Route], options: RunOptions) -> None:
        self.routes = routes  # where each model's calls really go
        self._simulator = None
        self._private = None
        self._check_script_at = 0.0
        # Tells a later scheduler whether workers on some other Redis may still be sending.
        self.shared_broker = options.redis and hashlib.sha256(shown_address(options.redis).encode()).hexdigest()[:16]
        with ExitStack() as stack:
            if options.redis is None:
                self._private = PrivateRedis()
                stack.callback(self._private.close)
            self.redis_url = self._private.url if self._private else str(options.redis)
            if options.simulate:
                from panelrun.simulator.config import SimulatorConfig
                from panelrun.simulator.process import Simulator

                config = SimulatorConfig(host=options.simulator_host or LOOPBACK)
                self._simulator = Simulator(config, study_path, options.scenario)
                self._simulator.start()
                stack.push(self._simulator)
            allowances = [(route.key_env, origin(route.base_url)) for route in routes.values() if route.key_env]
            self.pool = WorkerPool(options.workers, Orders(self.redis_url, location, allowances, options.concurrency))
            stack.callback(self.pool.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_until_ready(self) -> None:
        from panelrun.broker.queues import check_reachable

        if self._private:
            self._private.wait_until_ready()
        check_reachable(self.redis_url)
        if (simulator := self._simulator) is None:
            return
        simulator.__enter__()
        self.routes = simulator.in_place_of(self.routes)

    def tend(self) -> None:
        self.pool.revive()
        if self._private:
            self._private.revive()
        if self._simulator and time.monotonic() > self._check_script_at:
            self._check_script_at = time.monotonic() + 1
            self.check_script()

    def check_script(self) -> None:
        if self._simulator and (error := self._simulator.ledger().script_error):
            raise InputError(error)

    def announce(self, calls: Sequence["Call"]) -> None:
        """A batch's lines carry no header that could tell the simulator which trials they are."""
        if self._simulator:
            self._simulator.announce_trials({call.id: json.loads(call.label) for call in calls if call.label})
