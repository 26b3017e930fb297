"""Everything that can be made to go wrong, by name, and the choice of which request it strikes."""

import math
import time
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple, get_args

from panelrun.errors import InputError, suggest
from panelrun.providers.wire import FaultKind
from panelrun.simulator.config import FaultRule
from panelrun.simulator.exchange import Delivery, ErrorKind, Prompt

# Worded by the format that the request came in.
REJECTIONS: dict[ErrorKind, str] = {
    "bad_request": "This request cannot be processed.",
    "rejected_setting": "Unsupported parameter: 'temperature' is not supported with this model.",
    "too_large": "Request too large on tokens per min.",
    "bad_key": "Incorrect API key provided.",
    "unknown_model": "The model does not exist.",
    "rate_limited": "Rate limit reached.",
    "out_of_money": "Your credit balance is too low.",
    "server_error": "The server had an error.",
    "overloaded": "The server is overloaded.",
}
DELIVERIES: dict[str, Delivery] = {name: name for name in get_args(Delivery) if name != "whole"}
SPOILT_REPLIES = ("truncated", "refused", "empty", "unknown_finish", "missing_usage", "lone_surrogate")
NO_REPLIES = ("html_200", "error_in_200", "no_choices", "scripted")


class Signal(NamedTuple):
    """One vendor's own error, sent as it stands whatever the request's format."""

    preset: str
    meaning: FaultKind
    status: int
    body: dict[str, Any]
    retry_after: float | None = None


def _chat(preset: str, meaning: FaultKind, status: int, message: str, kind: str, code: str | None) -> Signal:
    return Signal(preset, meaning, status, {"error": {"message": message, "type": kind, "param": None, "code": code}})


def _anthropic(meaning: FaultKind, status: int, kind: str, message: str, code: str | None = None) -> Signal:
    error = {"type": kind, "message": message} | ({"details": {"error_code": code}} if code else {})
    return Signal("anthropic", meaning, status, {"type": "error", "error": error, "request_id": "req_simulated"})


def _gemini(meaning: FaultKind, status: int, message: str, quota: str | None = None) -> Signal:
    details = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]}]
    error = {"code": status, "status": "RESOURCE_EXHAUSTED", "message": message, "details": details if quota else []}
    return Signal("gemini", meaning, status, {"error": error})


def _openrouter(meaning: FaultKind, status: int, source: str, retry_after: float | None = None) -> Signal:
    error = {"code": status, "message": "A limit was reached.", "metadata": {"limit_source": f"openrouter_{source}"}}
    return Signal("openrouter", meaning, status, {"error": error}, retry_after)


_QUOTA_WORDING = "You exceeded your current quota, please check your plan and billing details."
_OPENAI_MONEY_CODES = (
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "usage_limit_exceeded",
    "billing_not_active",
    "insufficient_quota",
)
_XAI_BROKE = {"code": "Some resource has been exhausted", "error": "Your team has used all available credits."}

SIGNALS: dict[str, Signal] = {
    **{
        f"openai_{code}": _chat("openai", "out_of_money", 429, _QUOTA_WORDING, "insufficient_quota", code)
        for code in _OPENAI_MONEY_CODES
    },
    "openai_slow_down": _chat("openai", "throttled", 429, "Slow down.", "rate_limit_error", "slow_down"),
    "anthropic_credit_too_low": _anthropic(
        "out_of_money", 400, "invalid_request_error", "Your credit balance is too low to access the API."
    ),
    "anthropic_own_limit": _anthropic(
        "out_of_money", 400, "invalid_request_error", "You have reached your specified API usage limits."
    ),
    **{
        f"anthropic_{code}": _anthropic("out_of_money", 429, "rate_limit_error", "A limit was reached.", code)
        for code in ("enforced_spend_limit_reached", "contract_spend_limit_reached")
    },
    "anthropic_billing_error": _anthropic("out_of_money", 402, "billing_error", "There is a billing problem."),
    "anthropic_ramp_limit": _anthropic("throttled", 429, "rate_limit_error", "Slow down.", "ramp_limit_exceeded"),
    "gemini_payment_required": _gemini("out_of_money", 402, "Payment is required."),
    "gemini_credits_depleted": _gemini("out_of_money", 429, "Your prepayment credits are depleted."),
    "gemini_spending_cap": _gemini("out_of_money", 429, "Your project has exceeded its monthly spending cap."),
    "gemini_daily_quota": _gemini("quota", 429, _QUOTA_WORDING, "GenerateRequestsPerDayPerProjectPerModel"),
    "gemini_minute_quota": _gemini("throttled", 429, _QUOTA_WORDING, "GenerateRequestsPerMinutePerProjectPerModel"),
    "openrouter_credits": _openrouter("out_of_money", 402, "credits"),
    **{
        f"openrouter_{source}": _openrouter("out_of_money", 403, source)
        for source in ("key_limit", "workspace_budget", "guardrail_budget")
    },
    "openrouter_in_flight_budget": _openrouter("throttled", 402, "in_flight_budget", retry_after=1),
    "openrouter_daily_quota": Signal(
        "openrouter", "quota", 429, {"error": {"code": 429, "message": "Rate limit exceeded: free-models-per-day."}}
    ),
    "xai_credits_403": Signal("xai", "out_of_money", 403, _XAI_BROKE),
    "xai_credits_429": Signal("xai", "out_of_money", 429, _XAI_BROKE),
    "groq_blocked": _chat("groq", "out_of_money", 400, "Blocked.", "invalid_request_error", "blocked_api_access"),
    "groq_capacity": _chat("groq", "transient", 498, "No flex capacity.", "capacity_exceeded", None),
    "groq_daily_quota": _chat(
        "groq", "quota", 429, "Rate limit reached on requests per day (RPD).", "requests", "rate_limit_exceeded"
    ),
    **{
        f"{preset}_payment_required": _chat(preset, "out_of_money", 402, "Insufficient balance.", "unknown_error", None)
        for preset in ("deepseek", "together", "mistral")
    },
}

FAULT_NAMES: tuple[str, ...] = (*REJECTIONS, *DELIVERIES, *SPOILT_REPLIES, *NO_REPLIES, *SIGNALS)


class Faults:
    """A list of rules and their counts so far."""

    def __init__(self, rules: tuple[FaultRule, ...], seed: str, clock: Callable[[], float] = time.monotonic) -> None:
        for rule in rules:
            if rule.fault not in FAULT_NAMES:
                raise InputError(f"the simulator has no fault {rule.fault!r}; {suggest(rule.fault, FAULT_NAMES)}")
        self.rules = rules
        self._random = Random(seed)
        self._seen: Counter[tuple[int, int]] = Counter()
        self._clock = clock
        self._began: dict[int, float] = {}

    def strike(self, prompt: Prompt, body: bytes) -> FaultRule | None:
        for position, rule in enumerate(self.rules):
            if rule.contains is not None and not any(rule.contains in turn.content for turn in prompt.messages):
                continue
            counted = (position, hash(body) if rule.per_body else 0)
            self._seen[counted] += 1
            number = self._seen[counted] - rule.after
            if number <= 0 or (rule.first is not None and number > rule.first):
                continue
            now = self._clock()
            lasted = now - self._began.setdefault(position, now) - rule.after_seconds
            if 0 <= lasted < (math.inf if rule.seconds is None else rule.seconds) and self._random.random() < rule.rate:
                return rule
        return None
