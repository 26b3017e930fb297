"""Serving metrics if a port was asked for. Without one, prometheus-client is never imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from panelrun.errors import InputError
from panelrun.scheduler.options import LOOPBACK


@contextmanager
def publishing(role: Literal["run", "worker"], host: str | None, port: int | None) -> Iterator[Callable[[Any], None]]:
    """Yields the function to give each new `Progress` or `WorkerStatus` to."""
    if port is None:
        if host is not None:
            raise InputError("--metrics-host needs --metrics-port")
        yield lambda _: None
        return
    if port < 1:
        raise InputError("--metrics-port must be at least 1")

    from panelrun.listening import listening
    from panelrun.monitoring.metrics import Exporter, run_metrics, worker_metrics

    exporter: Exporter[Any] = Exporter(run_metrics) if role == "run" else Exporter(worker_metrics)
    with listening(host or LOOPBACK, port, exporter.handler(), "--metrics-port"):
        yield exporter.publish
        if role == "run":
            exporter.linger()
