"""The workers that `run` starts for itself. They end when it does, however it ends."""

import os
import subprocess
import sys

import msgspec

from panelrun.broker.jobs import ORDERS_VARIABLE, Orders
from panelrun.errors import PanelrunError

MOST_CRASHES = 3
EXIT_PATIENCE_S = 5


class WorkerPool:
    def __init__(self, size: int, orders: Orders) -> None:
        self._environment = {**os.environ, ORDERS_VARIABLE: msgspec.json.encode(orders).decode()}
        self._workers = [self._start() for _ in range(size)]
        self._crashes = 0

    def revive(self) -> None:
        for index, worker in enumerate(self._workers):
            if worker.poll() is None:
                continue
            worker.communicate()
            self._crashes += worker.returncode > 0  # a signal is someone else's doing
            if self._crashes >= MOST_CRASHES:
                raise PanelrunError("the workers keep failing with the error above; nothing stored is lost")
            self._workers[index] = self._start()

    def dismiss(self) -> None:
        """Tell them to end, without waiting."""
        for worker in self._workers:
            assert worker.stdin
            worker.stdin.close()

    def close(self) -> None:
        self.dismiss()
        for worker in self._workers:
            try:
                worker.wait(EXIT_PATIENCE_S)
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "panelrun.workers"],  # -P: no file of the user's may shadow a module
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is for the scheduler, which lets calls in flight land
        )
