"""A worker's way to one model: sending one attempt, and keeping what Redis should hear about it."""

import time
from collections.abc import Iterable

import httpx
import msgspec

from panelrun.broker.jobs import Call, limit_scopes, queue_name
from panelrun.errors import InputError
from panelrun.providers.cost import charge
from panelrun.providers.formats import wire_format
from panelrun.providers.rate_limit_headers import announced_limits
from panelrun.providers.wire import Fault, Limits, Route
from panelrun.storage.attempts import CANNOT_CONNECT, INTERRUPTED, WITHDRAWN, Outcome
from panelrun.workers.keys import Credentials, Secrets
from panelrun.workers.transport import CutShort, Transport

TRIAL_HEADER = "x-panelrun-trial"
_COMMON_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "panelrun"}
# Cookies can be credentials, and the rest say nothing about the call.
_UNKEPT_HEADERS = frozenset({"set-cookie", "content-length", "connection", "keep-alive", "transfer-encoding", "vary"})
# However long a provider asks us to wait, we ask again after this.
LONGEST_WAIT_S = 3600.0


class Report(msgspec.Struct, omit_defaults=True):
    """What has happened to a model's calls since the last exchange with Redis."""

    sent: int
    unsent: int
    replies: int
    throttled: int
    extra_input: int  # tokens used beyond those charged at the claim; often negative
    extra_output: int
    sent_ago: float | None = None  # since the latest throttled call was sent
    wait: float | None = None
    told: Limits | None = None


class ModelClient:
    """Sends attempts to one model, and tallies what the replies say about its limits."""

    def __init__(self, run_id: str, route: Route, credentials: Credentials, *, simulated: bool) -> None:
        self.route = route
        self.queue = queue_name(run_id, route.model)
        self.account, self.scope = limit_scopes(route)
        self.held_at = 0.0  # calls claimed before this were paced for a rate that the provider has refused
        self._credentials = credentials
        self._wire = wire_format(route)
        self._url = httpx.URL(self._wire.url)
        self._use(credentials.secrets)
        self._transport = Transport(route.timeout, use_proxy=not simulated)
        self._report = _empty_report()
        self._throttled_send = 0.0
        self._latest_headers: dict[str, str] | None = None

    def _use(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._headers = httpx.Headers({**_COMMON_HEADERS, **self._wire.headers(secrets.key), **secrets.headers})

    async def send(self, call: Call, body: list[bytes], outcome: Outcome) -> None:
        """Make the attempt and fill in its outcome, unread."""
        if self.route.auth:
            try:
                self._use(await self._credentials.current())
            except InputError as error:
                outcome.error, outcome.detail = CANNOT_CONNECT, str(error)
                return
        secrets = self._secrets.values  # as sent: a token may be renewed before the answer comes
        request = httpx.Request("POST", self._url, headers=self._headers, stream=httpx.ByteStream(b"".join(body)))
        if call.label:
            request.headers[TRIAL_HEADER] = call.label
        self._report.sent += 1
        outcome.sent, outcome.error = True, INTERRUPTED  # which stands if we are cancelled
        started = time.monotonic()
        try:
            response, answer = await self._transport.fetch(request)
        except httpx.ConnectError as error:
            outcome.error, outcome.detail, outcome.sent = CANNOT_CONNECT, str(error), False
            outcome.keep(None, {}, b"", secrets)
        except CutShort as error:
            outcome.error, outcome.detail = error.reason, str(error)
            outcome.keep(error.status, {}, error.body, secrets)
        else:
            outcome.error = None
            outcome.keep(response.status_code, kept_headers(response.headers.raw), answer, secrets)
            if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                self.held_at = time.monotonic()
        outcome.seconds = round(time.monotonic() - started, 6)

    def settle(self, call: Call, outcome: Outcome) -> int:
        """Read a stored outcome for what it cost and what it says about limits."""
        answer, report = outcome.answer(self._wire), self._report
        usage = answer.usage
        throttled = isinstance(answer, Fault) and answer.kind == "throttled"
        if not isinstance(answer, Fault):
            report.replies += 1
        elif throttled:
            report.throttled += 1
            self._throttled_send = max(self._throttled_send, outcome.at - outcome.seconds)
            if answer.retry_after is not None:
                report.wait = min(max(report.wait or 0, answer.retry_after), LONGEST_WAIT_S)
        if outcome.error == WITHDRAWN:
            report.unsent += 1
            report.extra_input -= call.input_tokens
            report.extra_output -= call.output_tokens
        elif usage:
            report.extra_input += usage.input - call.input_tokens
            report.extra_output += 0 if self.route.counts_max_tokens else usage.output - call.output_tokens
        self._latest_headers = outcome.headers or self._latest_headers
        return sum(charge(self.route, answer, call.reserve))

    def take_report(self) -> Report:
        report, self._report = self._report, _empty_report()
        if report.throttled:
            report.sent_ago = time.time() - self._throttled_send
        if self._latest_headers:
            report.told, self._latest_headers = announced_limits(self.route, self._latest_headers), None
        return report

    async def close(self) -> None:
        await self._transport.aclose()


def kept_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    return {
        name: value.decode("latin-1")
        for raw_name, value in raw
        if (name := raw_name.decode("latin-1").lower()) not in _UNKEPT_HEADERS
    }


def _empty_report() -> Report:
    return Report(0, 0, 0, 0, 0, 0)
