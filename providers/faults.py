"""Reads an error, in any vendor's shape, as a fault or as the model's refusal."""

import re
from typing import Any

import msgspec

from panelrun.providers.error_rules import (
    GATEWAY_TIMEOUTS,
    KIND_OF_STATUS,
    SIGNALS,
    STATUS_OF_CODE,
    STATUS_OF_RPC_CODE,
    Signal,
)
from panelrun.providers.lenient_json import dig, read_json, valid_unicode
from panelrun.providers.rate_limit_headers import retry_after
from panelrun.providers.wire import Fault, FaultKind, RawPayload, Reply, Route, Usage

_DETAIL_LENGTH = 300
_SEARCHED_LENGTH = 2000
_QUOTA_WAIT = 3600.0  # seconds; a longer wait is a quota, whatever it is called
_CODE_PATHS = (
    ("code",),
    ("type",),
    ("status",),
    ("details", "error_code"),
    ("metadata", "error_type"),
    ("metadata", "limit_source"),
    ("availability", "code"),
)
_PROMPT_PARAMS = ("messages", "input", "instructions", "system", "contents", "prompt")
_ECHOED_INPUT = re.compile(r"""['"]input['"]: |input_value=""")


class _Error(msgspec.Struct):
    status: int  # that of the error itself, when it came inside a 200
    codes: list[str]
    message: str
    param: str
    retry_delay: str


def one_line(text: str) -> str:
    line = " ".join(valid_unicode(text[: 4 * _DETAIL_LENGTH]).split())
    line = "".join(character if character.isprintable() else "\ufffd" for character in line)
    return line if len(line) <= _DETAIL_LENGTH else line[: _DETAIL_LENGTH - 1] + "…"


def unusable(reason: str, detail: str, usage: Usage | None = None) -> Fault:
    """A success with no reply in it. The model may well have worked, and been paid."""
    return Fault("transient", reason, one_line(detail), usage, billed=True)


def read_http_error(route: Route, payload: RawPayload) -> Reply | Fault:
    if 300 <= payload.status < 400:
        target = payload.headers.get("location", "another address")
        return Fault(
            "unavailable",
            f"http_{payload.status}",
            one_line(f"Redirects are not followed; check the endpoint's base_url. It redirects to {target}"),
        )
    document = read_json(payload.body)
    if isinstance(document, list) and document:  # Google wraps errors in a list on some routes
        document = document[0]
    if not isinstance(document, dict):
        document = {"message": payload.body[:_SEARCHED_LENGTH].decode(errors="replace")}
    error = document.get("error")
    if not isinstance(error, dict):
        error = {"message": error, **document}
    return _judge(route, payload, _gather(error, payload.status), f"http_{payload.status}")


def read_error_in_success(route: Route, payload: RawPayload, error: Any, usage: Usage | None) -> Reply | Fault:
    answer = _judge(route, payload, _gather(error, None), "error_in_200")
    # Only a plain rejection shows that the model never ran.
    if usage is not None or isinstance(answer, Reply) or answer.kind == "transient":
        answer.usage, answer.billed = usage, True
    return answer


def read_failure(route: Route, error: Any) -> Fault:
    """Why a whole batch failed."""
    return as_fault(_judge(route, RawPayload(200, {}, b""), _gather(error, None), "batch_failed"))


def as_fault(answer: Reply | Fault) -> Fault:
    """Where no model was asked, a refusal is only a rejected request."""
    return answer if isinstance(answer, Fault) else Fault("bad_request", "refused", answer.finish_reason or "")


def status_of_error(error: Any) -> int:
    """The HTTP status that an error would have come with."""
    return _gather(error, None).status


def _gather(error: Any, status: int | None) -> _Error:
    if not isinstance(error, dict):
        error = {"message": error}
    details = _listed(error.get("details"))
    words = [dig(error, *path) for path in _CODE_PATHS] + [dig(detail, "reason") for detail in details]
    codes = [word.lower() for word in words if isinstance(word, str)]
    if dig(error, "metadata", "flagged_input") is not None:  # OpenRouter's moderation has no code of its own
        codes.append("flagged_input")
    said = error.get("message") or error.get("detail")
    # Validation errors from pydantic servers: a list of {loc, msg}, with the input echoed beside them.
    problems = _listed(dig(said, "detail") or said)
    texts = [said, dig(error, "metadata", "raw")]
    texts += [f"{'.'.join(_texts(_listed(dig(each, 'loc'))))}: {_text(dig(each, 'msg'))}" for each in problems]
    # Groq says here that the output was cut. Anything else in this field is the model's own text.
    if (generated := _text(error.get("failed_generation"))).startswith("max completion tokens reached"):
        texts.append(generated)
    texts += [dig(violation, "quotaId") for each in details for violation in _listed(dig(each, "violations"))]
    return _Error(
        status or _status_within(error.get("code"), codes),
        codes,
        valid_unicode(" ".join(_texts(texts))[:_SEARCHED_LENGTH]),
        _text(error.get("param")),
        _text(next(filter(None, (dig(detail, "retryDelay") for detail in details)), None)),
    )


def _status_within(code: Any, codes: list[str]) -> int:
    if type(code) in (int, str) and re.fullmatch(r"[45][0-9][0-9]", str(code)):
        return int(code)
    if type(code) is int and code in STATUS_OF_RPC_CODE:
        return STATUS_OF_RPC_CODE[code]
    return next((STATUS_OF_CODE[word] for word in codes if word in STATUS_OF_CODE), 500)


def _judge(route: Route, payload: RawPayload, error: _Error, plain_reason: str) -> Reply | Fault:
    # What a server quotes of the prompt is not its own verdict.
    said = _ECHOED_INPUT.split(error.message, maxsplit=1)[0].lower()
    signal = next((signal for signal in SIGNALS if _matches(signal, route, payload, error, said)), None)
    wait = retry_after(payload, said, error.retry_delay)
    if signal is None or (signal.reason == "setting_rejected" and _blames_prompt(error, said)):
        signal = Signal(_kind_by_status(payload, error, said))
    billed = (
        (signal.billed and not route.format_1) or error.status in GATEWAY_TIMEOUTS or route.dialect in signal.billed_by
    )
    if signal.kind == "refused" or signal.kind == "truncated" or signal.kind == "malformed":
        word = signal.reason or next(code for code in error.codes if code in signal.codes.split())
        return Reply(signal.kind, "", word, billed=billed, request_id=request_id(payload))
    kind = "quota" if signal.kind in ("throttled", "transient") and (wait or 0) > _QUOTA_WAIT else signal.kind
    detail = one_line(f"{signal.advice} {error.message or ' '.join(error.codes)}")
    return Fault(kind, signal.reason or plain_reason, detail, None, billed, wait, error.status)


def _matches(signal: Signal, route: Route, payload: RawPayload, error: _Error, said: str) -> bool:
    if signal.statuses and error.status not in signal.statuses:
        return False
    if signal.presets and route.dialect not in signal.presets:
        return False
    if route.format_1 and not signal.in_format_1:
        return False
    if signal.header:
        name, pattern = signal.header
        if name not in payload.headers or not re.fullmatch(pattern, payload.headers[name]):
            return False
    if not signal.codes and not signal.phrase:
        return True
    return not set(signal.codes.split()).isdisjoint(error.codes) or bool(
        signal.phrase and re.search(signal.phrase, said)
    )


def _blames_prompt(error: _Error, said: str) -> bool:
    """Whether it is about this call's own messages. A role that the model rejects, it will reject in every call."""
    place = error.param or said.removeprefix("body.")
    return bool(re.match(rf"({'|'.join(_PROMPT_PARAMS)})($|[.:\[])", place)) and not error.param.endswith(".role")


def _kind_by_status(payload: RawPayload, error: _Error, said: str) -> FaultKind:
    kind = KIND_OF_STATUS.get(error.status, "bad_request" if 400 <= error.status < 500 else "transient")
    if error.status in (400, 422) and error.param and not _blames_prompt(error, said):
        kind = "unavailable"
    match payload.headers.get("x-should-retry"), kind:
        case "true", "bad_request" | "unavailable":
            return "transient"
        case "false", "transient":
            return "bad_request"
    return kind


def request_id(payload: RawPayload) -> str | None:
    found = payload.headers.get("x-request-id") or payload.headers.get("request-id")
    return found if found is None or found.isascii() else valid_unicode(found)


def _listed(value: Any) -> list[Any]:
    return value[:20] if isinstance(value, list) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _texts(values: list[Any]) -> list[str]:
    return [value for value in values if isinstance(value, str)]
