"""How a run is carried out. None of this is part of the study's design."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from panelrun.errors import InputError
from panelrun.money import to_nano

if TYPE_CHECKING:
    from panelrun.study.model import Study

DEFAULT_CONCURRENCY = 1000
DEFAULT_LEASE_S = 10.0
DEFAULT_OUTAGE_WAIT_S = 3600.0
LOOPBACK = "127.0.0.1"
MOST_USD = 1_000_000
MOST_WORKERS = 256
_HOST = re.compile(r"(?!0\.0\.0\.0$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    max_usd: float | None = None
    allow_partial: bool = False
    simulate: bool = False
    scenario: str | None = None
    simulator_host: str | None = None
    redis: str | None = None
    workers: int = 1
    concurrency: int = DEFAULT_CONCURRENCY
    lease: float = DEFAULT_LEASE_S
    retry_failed: bool = False
    accept_outage: bool = False
    outage_wait: float = DEFAULT_OUTAGE_WAIT_S
    keep_going: bool = False
    pause: bool = True
    metrics_port: int | None = None
    metrics_host: str | None = None

    def __post_init__(self) -> None:
        if self.max_usd is not None and not 0 <= self.max_usd <= MOST_USD:
            raise InputError(f"--max-usd must be between 0 and {MOST_USD:,}")
        if not 0 <= self.workers <= MOST_WORKERS:
            raise InputError(f"--workers must be between 0 and {MOST_WORKERS}")
        if self.workers == 0 and self.redis is None:
            raise InputError("--workers 0 needs --redis, where separately started workers can find the run")
        if self.concurrency < 1:
            raise InputError("--concurrency must be at least 1")
        if not 1 <= self.lease < math.inf:
            raise InputError("--lease must be at least 1 second")
        if not 0 <= self.outage_wait < math.inf:
            raise InputError("--outage-wait must be a number of seconds, 0 or more")
        if self.scenario is not None and not self.simulate:
            raise InputError("--scenario needs --simulate")
        if self.simulator_host is not None and not self.simulate:
            raise InputError("--simulator-host needs --simulate")
        if self.simulator_host is not None and not _HOST.fullmatch(self.simulator_host):
            raise InputError("--simulator-host takes the name or IPv4 address at which workers can reach this machine")

    def cap(self, study: "Study") -> int:
        """In nano-dollars: --max-usd, else the study's own."""
        budget = study.spec.budget
        return to_nano(self.max_usd if self.max_usd is not None else budget.max_usd if budget else 0)


class RunKeywords(TypedDict, total=False):
    """`RunOptions` as keyword arguments."""

    max_usd: float | None
    allow_partial: bool
    simulate: bool
    scenario: str | None
    simulator_host: str | None
    redis: str | None
    workers: int
    concurrency: int
    lease: float
    retry_failed: bool
    accept_outage: bool
    outage_wait: float
    keep_going: bool
    pause: bool
    metrics_port: int | None
    metrics_host: str | None
