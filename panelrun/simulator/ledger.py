"""The provider's own ledger. It shares no code with panelrun's, so that each can be checked against the other."""

import time
from collections import Counter
from hashlib import sha256

import msgspec

from panelrun.simulator.config import Price
from panelrun.simulator.exchange import Completion

NO_STATUS = 0  # the connection was dropped or left hanging
_SUMS = (
    "requests",
    "billed",
    "billed_requests",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "hung_up",
    "delivered",
    "work_seconds",
    "delivered_seconds",
)


class Totals(msgspec.Struct):
    requests: int = 0  # live requests for a reply, and the answered lines of ended batches
    by_status: dict[int, int] = {}
    billed: int = 0  # nano-dollars, booked on arrival, so whether or not the client waits for the reply
    billed_requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    hung_up: int = 0
    in_flight: int = 0
    peak_concurrency: int = 0
    first_request_at: float | None = None  # Unix time
    last_request_at: float | None = None
    last_reply_at: float | None = None
    delivered: int = 0  # live replies that the client was still waiting for
    work_seconds: float = 0.0  # that the model takes over its replies, queueing apart; booked on arrival
    delivered_seconds: float = 0.0  # the part of that whose replies were delivered
    limit_use: dict[str, float] = {}  # see `Limiter.use`; the account's limits in the ledger, a model's in its totals

    def slot_use(self, slots: int) -> float:
        """The share of the slots' time, from the first request to the last reply, that went on delivered replies."""
        if self.first_request_at is None or self.last_reply_at is None:
            return 0.0
        return self.delivered_seconds / (slots * (self.last_reply_at - self.first_request_at))


class Ledger(Totals):
    models: dict[str, Totals] = {}  # by id; with a study, by the study's name
    keys: dict[str, int] = {}  # requests by the key they carried
    batches: int = 0  # accepted
    batch_lines: int = 0
    script_error: str | None = None  # the first failure of the study's own simulation


class LoggedRequest(msgspec.Struct, gc=False):
    at: float  # Unix time of arrival
    seconds: float  # until the answer is due
    model: str
    status: int
    billed: int
    input_tokens: int
    output_tokens: int
    digest: str  # SHA-256 of the body
    reply_id: str | None
    fault: str | None
    custom_id: str | None  # of a batch line
    body: bytes | None
    headers: dict[str, str] | None


class Recorder:
    """Keeps the ledger and the log of requests."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.requests: list[LoggedRequest] = []

    def totals(self, model: str) -> Totals:
        if (totals := self.ledger.models.get(model)) is None:
            totals = self.ledger.models[model] = Totals()
        return totals

    def count(self, model: str, status: int, billed: Completion | None) -> None:
        totals = self.totals(model)
        totals.requests += 1
        totals.by_status[status] = totals.by_status.get(status, 0) + 1
        totals.last_request_at = time.time()
        if totals.first_request_at is None:
            totals.first_request_at = totals.last_request_at
        if billed:
            totals.billed += billed.cost
            totals.billed_requests += 1
            totals.input_tokens += billed.input_tokens
            totals.output_tokens += billed.output_tokens
            totals.cached_tokens += billed.cached_tokens
            totals.cache_write_tokens += billed.cache_write_tokens

    def begin(self, totals: Totals, work: float) -> None:
        totals.work_seconds += work
        for scope in (self.ledger, totals):
            scope.in_flight += 1
            if scope.in_flight > scope.peak_concurrency:
                scope.peak_concurrency = scope.in_flight

    def end(self, totals: Totals, work: float | None, hung_up: bool) -> None:
        """`work` is None if the answer is no reply."""
        self.ledger.in_flight -= 1
        totals.in_flight -= 1
        totals.hung_up += hung_up
        if work is not None and not hung_up:
            totals.delivered += 1
            totals.delivered_seconds += work
            totals.last_reply_at = self.ledger.last_reply_at = time.time()

    def summed(self) -> Ledger:
        """The account's totals are added up only when someone asks."""
        ledger, models = self.ledger, self.ledger.models.values()
        for name in _SUMS:
            setattr(ledger, name, sum(getattr(totals, name) for totals in models))
        ledger.by_status = dict(sum((Counter(totals.by_status) for totals in models), Counter[int]()))
        times = [at for totals in models for at in (totals.first_request_at, totals.last_request_at) if at]
        ledger.first_request_at, ledger.last_request_at = min(times, default=None), max(times, default=None)
        return ledger


def digest(body: bytes) -> str:
    return sha256(body).hexdigest()


def bill(price: Price, completion: Completion, *, batched: bool, at_breakpoints: bool = False) -> int:
    """Nano-dollars, rounded up. A cache that works `at_breakpoints` has usual rates, for a price that gives none."""
    passed = [tier for tier in price.above if completion.input_tokens > tier[0]] if price.above else None
    if passed:
        price = max(passed, key=lambda tier: tier[0])[1]
    read, written = completion.cached_tokens, completion.cache_write_tokens
    femto = (completion.input_tokens - read - written) * round(price.input * 1e9)
    femto += completion.output_tokens * round(price.output * 1e9)
    if read or written:
        usual_read, usual_write = (price.input * 0.1, price.input * 1.25) if at_breakpoints else (price.input,) * 2
        femto += read * round((usual_read if price.cache_read is None else price.cache_read) * 1e9)
        femto += written * round((usual_write if price.cache_write is None else price.cache_write) * 1e9)
    return -(-femto // (2_000_000 if batched else 1_000_000))
