"""What a server says about pace: how long to wait, and its limits per minute."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from panelrun.providers.presets import quirks
from panelrun.providers.wire import Limits, RawPayload, Route

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h)")
_DURATION = re.compile(f"(?:{_PART.pattern})+")
_IN_MESSAGE = re.compile(
    rf"(?:try again|retry) (?:in|after) (?:(?P<duration>{_DURATION.pattern})\b|"
    r"(?P<count>\d{1,12}(?:\.\d{1,12})?) (?P<unit>millisecond|second|minute|hour))",
    re.IGNORECASE,
)
_UNIX_TIME_FROM = 10**9  # no one asks for a wait of 31 years

# As Anthropic, Mistral and Cerebras name it.
_REQUESTS_A_MINUTE = (
    "anthropic-ratelimit-requests-limit",
    "x-ratelimit-limit-req-minute",
    "x-ratelimit-limit-requests-minute",
)

# Each exhausted allowance says when it comes back: (remaining, reset).
_ALLOWANCES = (
    *((f"x-ratelimit-remaining-{kind}", f"x-ratelimit-reset-{kind}") for kind in ("requests", "tokens")),
    *(
        (f"anthropic-ratelimit-{kind}-remaining", f"anthropic-ratelimit-{kind}-reset")
        for kind in ("requests", "tokens", "input-tokens", "output-tokens")
    ),
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("ratelimit-remaining", "ratelimit-reset"),
)


def retry_after(payload: RawPayload, message: str = "", retry_delay: str = "") -> float | None:
    """Seconds to wait, from the best hint there is. `retry_delay` is the one that Gemini puts in the body."""
    headers = payload.headers
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if (milliseconds := _number(headers.get(name))) is not None:
            return milliseconds / 1000
    for hint in (headers.get("retry-after", ""), retry_delay, _hint_in(message)):
        if (wait := _seconds(hint, payload)) is not None:
            return wait
    resets = [_seconds(headers.get(reset, ""), payload) for left, reset in _ALLOWANCES if headers.get(left) == "0"]
    return max(filter(None, resets), default=None)


def announced_limits(route: Route, headers: Mapping[str, str]) -> Limits | None:
    """The limits per minute that a reply's headers state, if any."""
    get = headers.get
    requests = None if _counts_requests_by_day(route, headers) else get("x-ratelimit-limit-requests")
    rpm = next(filter(None, map(get, _REQUESTS_A_MINUTE)), requests)
    input_tpm = get("anthropic-ratelimit-input-tokens-limit")
    output_tpm = get("anthropic-ratelimit-output-tokens-limit")
    # Beside the separate two, Anthropic's `tokens` only repeats whichever limit is tightest at the moment.
    tpm = (
        get("x-ratelimit-limit-tokens-minute")
        or get("x-ratelimit-limit-tokens")
        or (None if input_tpm or output_tpm else get("anthropic-ratelimit-tokens-limit"))
    )
    if not (rpm or tpm or input_tpm or output_tpm):
        return None
    stated = [_number(value) or None for value in (rpm, tpm, input_tpm, output_tpm)]  # Azure sends 0 and -1 as junk
    return Limits(stated[0], stated[1], stated[2], stated[3]) if any(stated) else None


def _counts_requests_by_day(route: Route, headers: Mapping[str, str]) -> bool:
    return quirks(route).request_limit_is_daily or "x-groq-region" in headers


def _number(text: str | None) -> float | None:
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < math.inf else None


def _hint_in(message: str) -> str:
    if not (found := _IN_MESSAGE.search(message)):
        return ""
    if found["duration"]:
        return found["duration"].lower()
    unit = found["unit"].lower()
    return found["count"] + ("ms" if unit == "millisecond" else unit[0])


def _seconds(hint: str, payload: RawPayload) -> float | None:
    """From bare seconds, a duration such as 6m0s, a Unix time in seconds or milliseconds, or a date."""
    if not (hint := hint.strip()):
        return None
    if (number := _number(hint)) is not None:
        if number < _UNIX_TIME_FROM:
            return number
        instant: float | None = number / 1000 if number >= 1000 * _UNIX_TIME_FROM else number
    elif _DURATION.fullmatch(hint):
        return sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(hint))
    else:
        instant = unix_time(hint)
    now = _now(payload)
    return None if instant is None or not now else max(0.0, instant - now)


def _now(payload: RawPayload) -> float:
    # Ours is finer than the Date header's whole seconds, but an instant means nothing if the two clocks disagree.
    theirs = unix_time(payload.headers.get("date", ""))
    return theirs if theirs is not None and abs(theirs - payload.received_at) > 2 else payload.received_at


def unix_time(text: str) -> float | None:
    """Of an HTTP or an RFC 3339 date."""
    from email.utils import parsedate_to_datetime

    is_rfc_3339 = text[4:5] == "-"
    try:
        moment = datetime.fromisoformat(text) if is_rfc_3339 else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
