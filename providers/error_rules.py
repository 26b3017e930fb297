"""What vendors' errors mean, as data. The first signal that matches decides; with none, the HTTP status does.

A signal holds for every endpoint, since proxies pass errors through, unless vendors mean different things by it.
"""

from typing import Literal

import msgspec

from panelrun.providers.wire import FaultKind


class Signal(msgspec.Struct, frozen=True):
    """It matches on any of its codes or on its phrase; with neither, on its statuses alone."""

    kind: FaultKind | Literal["refused", "truncated", "malformed"]  # those three are a reply's finish
    reason: str | None = None  # None: the HTTP status
    codes: str = ""  # separated by spaces, in lower case
    phrase: str | None = None  # a pattern searched for in the lower-cased message
    statuses: tuple[int, ...] = ()
    presets: tuple[str, ...] = ()
    header: tuple[str, str] | None = None  # one that must be there, and a pattern for its value
    billed: bool = False  # the model may have run
    billed_by: tuple[str | None, ...] = ()  # presets; None is an endpoint with no preset
    advice: str = ""
    in_format_1: bool = True  # False: it would change what such a run recorded or charged


_REJECTED = (400, 422)
_SETTING = (
    r"\b(temperature|top_?[pk]|max_?(completion_?|output_?|new_?)?tokens|(random_)?seed|stop(_?sequences)?|"
    r"reasoning([_.]?effort)?|effort|think(ing)?(_?(config|level|budget))?|response_?(format|json_?schema)|"
    r"(json_)?schema|output_config|generation_?config|service_tier|(frequency|presence)_penalty|logprobs)\b"
)
_OBJECTION = (
    r"\b(unsupported|invalid|unknown|unrecognized|deprecated|must|should be|cannot|only|too (large|small|high|low)|"
    r"out of range|not (be )?(support|allow|permit|enabl|availab|valid)\w*|maximum allowed)\b"
)
_FILTERED = (
    r"content exists risk|"  # DeepSeek
    r"may contain inappropriate content|"  # Alibaba
    r"rejected because it was considered high risk|"  # Moonshot
    r"\b(blocked|filtered|flagged|rejected)\b.{0,60}\b(content (filter|management|moderation|policy|safety)|"
    r"usage polic|safety (system|filter))"  # Anthropic, OpenAI, Bedrock
)

SIGNALS = (
    # OpenRouter's one 402 that passes by itself: too much estimated cost is in flight.
    Signal("throttled", codes="openrouter_in_flight_budget"),
    Signal(
        "out_of_money",
        "out_of_money",
        codes="insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded "
        "project_spend_limit_exceeded organization_usage_limit_exceeded api_key_spend_limit_exceeded "
        "usage_limit_exceeded billing_not_active billing_hard_limit_reached "  # OpenAI
        "enforced_spend_limit_reached contract_spend_limit_reached billing_error "  # Anthropic
        "openrouter_credits openrouter_key_limit openrouter_workspace_budget openrouter_guardrail_budget "
        "blocked_api_access "  # Groq
        "budget_exceeded",  # the LiteLLM proxy
        phrase="credit balance is too low|reached your specified|"  # Anthropic
        "prepayment credits are depleted|monthly spending cap|"  # Gemini
        "used all available credits",  # xAI
    ),
    Signal(
        "out_of_money",
        "out_of_money",
        codes="exceeded_current_quota_error arrearage 1113",  # Moonshot, Alibaba, Zhipu
        phrase="^sorry, your account balance is insufficient|"  # SiliconFlow
        "^key limit exceeded|"  # OpenRouter
        "doesn't have any credits yet",  # xAI
        in_format_1=False,
    ),
    # Gemini uses the same words for an ordinary rate limit.
    Signal("out_of_money", "out_of_money", phrase="exceeded your current quota", presets=("openai",)),
    Signal("throttled", statuses=(402,), presets=("openrouter",), header=("retry-after", ".*")),
    Signal("out_of_money", "out_of_money", statuses=(402,)),
    Signal(
        "bad_key",
        codes="invalid_api_key api_key_invalid authentication_error organization_on_hold failed_precondition",
        phrase="api key not valid|api key expired|incorrect api key",
    ),
    Signal("bad_key", codes="organization_restricted", phrase="organization has been disabled", in_format_1=False),
    Signal(
        "bad_key",
        "workspace_required",
        phrase="anthropic-workspace-id",
        statuses=(400, 403, 404),
        advice="Give the endpoint `headers: {anthropic-workspace-id: wrkspc_…}`, or use a key of one workspace.",
    ),
    Signal("refused", codes="content_filter", billed_by=("azure", None)),  # the code is Azure's own
    Signal(
        "refused",
        codes="content_policy_violation refusal invalid_prompt bio_policy cyber_policy misalignment_policy_violation "
        "flagged_input",
    ),
    Signal(
        "refused",
        "moderation",
        phrase="requires moderation|was flagged|request blocked",
        statuses=(403,),
        presets=("openrouter",),
    ),
    Signal("refused", "moderation", phrase="requires moderation", statuses=(403,)),
    Signal(
        "refused",
        "moderation",
        phrase="content violates (usage|safety) guidelines|safety_check_type",  # xAI, which charges a fee for it
        statuses=(403,),
        billed=True,
    ),
    Signal(
        "refused",
        "moderation",
        codes="data_inspection_failed datainspectionfailed 1301 content_filtered moderation_blocked",  # Alibaba, Zhipu
        phrase=_FILTERED,
        statuses=(400, 422, 451),  # with a 403, these words may be a firewall's
        billed=True,  # it may be the output that was filtered
        in_format_1=False,
    ),
    Signal(
        "truncated",
        "length",
        phrase="max_tokens or model output limit was reached|"  # OpenAI
        "max completion tokens reached before generating",  # Groq
        statuses=_REJECTED,
        billed=True,
        in_format_1=False,
    ),
    Signal(
        "malformed",
        codes="json_validate_failed output_parse_failed tool_use_failed",  # Groq
        billed=True,
        in_format_1=False,
    ),
    Signal(
        "malformed",
        "invalid_tool_call",
        phrase="^(error parsing tool call|failed to parse (tool call|input at pos))",  # Ollama, llama.cpp
        billed=True,
        in_format_1=False,
    ),
    Signal("bad_request", "request_too_large", phrase="request too large", statuses=(413, 429)),
    Signal("quota", "daily_quota", phrase=r"per[ _-]?day|\bdaily\b", statuses=(429,)),
    Signal(
        "bad_request",
        "prompt_too_long",
        codes="context_length_exceeded exceed_context_size_error",
        billed_by=("azure",),
    ),
    Signal(
        "bad_request",
        "prompt_too_long",
        phrase=r"prompt is too long|context[ _](length|window|size|limit)|maximum prompt length|input token count|"
        r"tokens \+ `max_new_tokens`",
        statuses=(400, 403, 413, 422),
        billed_by=("azure",),
    ),
    Signal(
        "bad_request",
        "prompt_too_long",  # though some of these name a setting, which would stop the model for every item
        phrase=r"max_tokens must be at least 1, got -|maximum model length|input is too long|range of input length|"
        r"inputs. tokens and .max_new_tokens",
        statuses=_REJECTED,
        in_format_1=False,
    ),
    Signal("bad_request", statuses=(403,), presets=("together",)),
    Signal(
        "unavailable",
        "price_too_low",
        phrase="satisfy the max price",
        advice="No host is as cheap as the model's `price`; give it the price of a host that you accept.",
    ),
    Signal("throttled", codes="capacity_exhausted token_limit_exceeded"),  # the second: OpenAI's batch queue is full
    Signal("transient", codes="temporarily_unavailable"),
    Signal(
        "unavailable",
        "model_rejected",
        codes="model_not_found deploymentnotfound invalid_model model_decommissioned model_not_available "
        "wrong_endpoint no_endpoints model_deprecated model_unavailable_upstream privacy_restricted "
        "constraint_filtered free_variant_ended region_restricted tier_not_allowed model_permission_blocked_org "
        "model_permission_blocked_project",
    ),
    Signal(
        "unavailable",
        "model_rejected",
        phrase=r"\bmodel\b.{0,120}\bnot (available|supported|allowed|enabled)|"
        r"(not|n't|no) (have )?access to (the |this )?model|^author \S+ is banned",
        statuses=(403, 451),
    ),
    Signal(
        "unavailable",
        "model_rejected",
        statuses=(429,),
        header=("x-ratelimit-limit-req-minute", "0"),
        advice="The account's plan allows this model no requests.",  # Mistral
    ),
    Signal(
        "unavailable",
        "setting_rejected",
        phrase="max_tokens.{0,80}use .?max_completion_tokens",
        statuses=_REJECTED,
        advice="Add `preset: openai` to the endpoint, so that max_tokens is sent under the name it wants.",
    ),
    Signal(
        "unavailable",
        "setting_rejected",
        codes="unsupported_parameter unsupported_value unknown_parameter extra_forbidden",
        phrase=f"{_SETTING}.{{0,80}}{_OBJECTION}|{_OBJECTION}.{{0,40}}{_SETTING}|^{_SETTING}[.:]|"
        "extra inputs are not permitted|unrecognized request argument|unknown (name|parameter|field)|unexpected fields",
        statuses=_REJECTED,
    ),
    Signal(
        "unavailable",
        "model_rejected",
        phrase=r"(invalid|unknown|unsupported|not a valid|no such|not a chat) model|^model[:.]|"
        r"\bmodel\b.{0,120}\b(not found|not exist|decommissioned|deprecated|retired|no longer|"
        r"not (supported|available))",
        statuses=_REJECTED,
    ),
)

KIND_OF_STATUS: dict[int, FaultKind] = {
    401: "bad_key",
    403: "bad_key",
    404: "unavailable",
    405: "unavailable",
    407: "bad_key",
    408: "transient",
    409: "transient",
    410: "unavailable",
    425: "transient",
    429: "throttled",
    498: "transient",  # Groq's flex tier is full
    499: "transient",
}

# The model may have gone on working after the gateway gave up.
GATEWAY_TIMEOUTS = (408, 504, 524)

# An error inside a 200, or in a batch's results, may come with a word and no status.
STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_error": 403,
    "permission_denied": 403,
    "not_found_error": 404,
    "not_found": 404,
    "request_too_large": 413,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "resource_exhausted": 429,
    "slow_down": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
    "billing_error": 402,
    "context_length_exceeded": 400,
}

# In Gemini's batches an error's code is a google.rpc.Code.
STATUS_OF_RPC_CODE = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}
