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
from panelrun.providers.token_limits import GUESSED_OUTPUT_TOKENS, limited_tokens
from panelrun.providers.wire import CANNOT_CONNECT, Fault, Limits, Route, Usage
from panelrun.storage.attempts import INTERRUPTED, WITHDRAWN, Outcome
from panelrun.workers.keys import Credentials, Secrets
from panelrun.workers.proxies import proxy_for
from panelrun.workers.transport import STREAM_BYTES_PER_TOKEN, CutShort, Transport, Upload

TRIAL_HEADER = "x-panelrun-trial"
_COMMON_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "panelrun"}
# Cookies can be credentials, and the rest say nothing about the call.
_UNKEPT_HEADERS = frozenset({"set-cookie", "content-length", "connection", "keep-alive", "transfer-encoding", "vary"})
# However long a provider asks us to wait, we ask again after this.
LONGEST_WAIT_S = 3600.0
# A gateway says at once that it cannot reach its server. Later than this, the server had probably taken the call.
BAD_GATEWAY, LATE_S = (502, 520), 1.0
RECENT_REPLIES = 50


class Report(msgspec.Struct, omit_defaults=True):
    """What has happened to a model's calls since the last exchange with Redis."""

    sent: int
    unsent: int
    replies: int
    throttled: int
    extra_input: int  # tokens used beyond those charged at the claim; often negative
    extra_output: int
    most_output: int | None = None  # to charge at the next claims, where `max_tokens` does not count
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
        self.wire = wire_format(route)
        self._url, self._stream_url = httpx.URL(self.wire.url), httpx.URL(self.wire.stream_url)
        if not simulated:
            proxy_for(self.wire.url)
        self._use(credentials.secrets)
        self._transport = Transport(route.timeout, use_proxy=not simulated)
        self._report = _empty_report()
        self._throttled_send = 0.0
        self._usual_output, self._replies = float(GUESSED_OUTPUT_TOKENS), 0
        self._most_output: int | None = None
        self._latest_headers: dict[str, str] | None = None

    def claimed(self, call: Call) -> tuple[int, int]:
        """Returns the input and output tokens that the provider will probably count, which the limits now hear of."""
        output = call.output_tokens if self._most_output is None else min(call.output_tokens, self._most_output)
        expected = limited_tokens(self.route, Usage(call.input_tokens, output), call.output_tokens)
        self._recharge((call.input_tokens, output), expected)
        return expected

    def _use(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._headers = httpx.Headers({**_COMMON_HEADERS, **self.wire.headers(secrets.key), **secrets.headers})

    def streams(self, call: Call) -> bool:
        return call.may_stream and self.wire.streams(call.output_tokens)

    async def send(self, call: Call, body: list[bytes], outcome: Outcome) -> None:
        """Make the attempt and fill in its outcome, unread."""
        if self.route.auth:
            try:
                self._use(await self._credentials.current())
            except InputError as error:
                outcome.error, outcome.detail = CANNOT_CONNECT, str(error)
                return
        secrets = self._secrets.values  # as sent: a token may be renewed before the answer comes
        url, more_bytes = self._url, 0
        if is_stream := self.streams(call):
            url, more_bytes = self._stream_url, STREAM_BYTES_PER_TOKEN * call.output_tokens
        request = httpx.Request("POST", url, headers=self._headers, stream=Upload(body))
        if is_stream:
            request.headers["connection"] = "close"  # llama.cpp hangs up after a stream, and does not say that it will
        if call.label:
            request.headers[TRIAL_HEADER] = call.label
        self._report.sent += 1
        outcome.sent, outcome.error = True, INTERRUPTED  # which stands if we are cancelled
        started = time.monotonic()
        try:
            response, answer = await self._transport.fetch(request, more_bytes)
        except httpx.ConnectError as error:
            outcome.error, outcome.detail, outcome.sent = CANNOT_CONNECT, str(error), False
            outcome.keep(None, {}, b"", secrets)
        except CutShort as error:
            outcome.error, outcome.detail = error.reason, str(error)
            outcome.keep(error.status, kept_headers(error.headers), error.body, secrets)
        else:
            outcome.error = None
            outcome.keep(response.status_code, kept_headers(response.headers.raw), answer, secrets)
            if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                self.held_at = time.monotonic()
        outcome.seconds = round(time.monotonic() - started, 6)
        outcome.late = outcome.status in BAD_GATEWAY and outcome.seconds > LATE_S

    def settle(self, call: Call, outcome: Outcome, expected: tuple[int, int]) -> int:
        """Read a stored outcome for what it cost and what it says about limits."""
        answer, report = outcome.answer(self.wire, had_tools=call.has_tools), self._report
        usage = answer.usage
        throttled = isinstance(answer, Fault) and answer.kind == "throttled"
        if not isinstance(answer, Fault):
            report.replies += 1
        elif throttled:
            report.throttled += 1
            self._throttled_send = max(self._throttled_send, outcome.at - outcome.seconds)
            if answer.retry_after is not None:
                report.wait = min(max(report.wait or 0, answer.retry_after), LONGEST_WAIT_S)
        report.unsent += outcome.error == WITHDRAWN
        if usage:
            self._replies += 1
            self._usual_output += (usage.output - self._usual_output) / min(self._replies, RECENT_REPLIES)
            self._recharge(expected, limited_tokens(self.route, usage, call.output_tokens))
        elif not outcome.sent or (isinstance(answer, Fault) and answer.reason == "request_too_large"):
            self._recharge(expected, (0, 0))
        elif not (answer.billed or self.route.counts_max_tokens):
            self._recharge(expected, (expected[0], 0))
        self._latest_headers = outcome.headers or self._latest_headers
        return sum(charge(self.route, answer, call.reserve))

    def take_report(self) -> Report:
        report, self._report = self._report, _empty_report()
        if not self.route.counts_max_tokens:
            report.most_output = self._most_output = round(self._usual_output)
        if report.throttled:
            report.sent_ago = time.time() - self._throttled_send
        if self._latest_headers:
            report.told, self._latest_headers = announced_limits(self.route, self._latest_headers), None
        return report

    def _recharge(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        self._report.extra_input += after[0] - before[0]
        self._report.extra_output += after[1] - before[1]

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
