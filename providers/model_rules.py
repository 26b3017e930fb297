"""What is known about particular models, as data. A rule that names no preset also holds behind a proxy or router."""

import re
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from panelrun.providers.spellings import EFFORTS, Fields
from panelrun.providers.wire import Api, Route, Settings, UnsupportedSettingError


class ModelRule(msgspec.Struct, frozen=True, kw_only=True):
    # Whom it is about. The patterns are searched for, in lower case.
    model: str = ""
    address: str = ""
    presets: tuple[str, ...] = ()
    api: Api | None = None
    # What it says.
    barred: str | None = None  # why no study can use the model
    ignores: tuple[str, ...] = ()
    rejects: tuple[str, ...] = ()
    only_default: tuple[str, ...] = ()  # sampling settings that it rejects at any value but 1
    under_reasoning: tuple[str | None, ...] | None = None  # the three above hold only under these reasoning words
    lacks: Mapping[str, str] = {}  # "prefill" or "attachments", with why and the fix
    lacks_reasoning: tuple[str, ...] = ()
    reasoning: Mapping[str, Fields] = {}  # its own spelling of a word
    stream_above: int | None = None  # past this `max_tokens`, a call has to stream
    unbounded_output: bool = False  # max_tokens does not bound its reasoning
    hidden_prompt_tokens: int = 0  # billed for a system prompt of the vendor's own


_SAMPLING = ("temperature", "top_p")
_THINKING = ("hidden", *EFFORTS)
_OPENAI = ("openai", "azure")
_CLAUDE_4_7_ON = r"claude-[a-z]+-(4[-.][7-9]|[5-9])(?!\d)"
_CLAUDE_UP_TO_4_5 = r"claude-(3|[a-z]+-4([-.][015])?(-\d{8})?$)"
_GEMINI_3_6_ON = r"gemini-(3\.5-flash-lite|3\.[6-9]|[4-9])"
_SEARCHES = "adds a search fee that no token price covers"
_NO_PREFILL = {"prefill": "does not continue a prefill; end the prompt with a user message"}

RULES = (
    ModelRule(presets=_OPENAI, only_default=_SAMPLING, under_reasoning=EFFORTS),
    ModelRule(presets=_OPENAI, rejects=("logprobs",), under_reasoning=EFFORTS),
    ModelRule(model=r"\bgrok-(4\.([2-9]|1\d)|[5-9])", ignores=("logprobs",)),
    ModelRule(model=rf"{_CLAUDE_4_7_ON}|claude-[a-z]+-4[-.]6|{_GEMINI_3_6_ON}|gpt-oss", lacks=_NO_PREFILL),
    # For any other model it depends on the host, and one that starts a new turn does not say so.
    ModelRule(presets=("openrouter",), model=r"^(?!anthropic/|google/gemini)", lacks=_NO_PREFILL),
    ModelRule(
        address=r"//api\.deepseek\.com(?!/beta|/anthropic)",
        lacks={"prefill": "continues a prefill only with the endpoint's `base_url: https://api.deepseek.com/beta`"},
    ),
    ModelRule(presets=("deepseek",), model="^(?!.*flash)", lacks={"attachments": "reads only text"}),
    ModelRule(presets=_OPENAI, model=r"^gpt-6\.1-sol", lacks_reasoning=("off", "minimal")),
    ModelRule(presets=_OPENAI, model=r"^gpt-6\.2-astra", lacks_reasoning=("off",)),
    ModelRule(model=_CLAUDE_4_7_ON, only_default=_SAMPLING),
    ModelRule(api="anthropic", model="claude-", only_default=("temperature",), under_reasoning=_THINKING),
    ModelRule(api="anthropic", model=_CLAUDE_UP_TO_4_5, lacks_reasoning=_THINKING),
    ModelRule(model=r"claude-(opus-5[-.]5|fable-5[-.]1)", lacks_reasoning=("off",)),
    ModelRule(api="anthropic", model="claude-sonnet-5-5", reasoning={"off": {"thinking.type": "between_tools"}}),
    ModelRule(api="anthropic", model=r"claude-(opus-4([-.][01])?(\D\d{8}|$)|4-opus)", stream_above=8192),
    ModelRule(address=r"//api\.fireworks\.ai\b", stream_above=4096),
    ModelRule(model=_GEMINI_3_6_ON, ignores=_SAMPLING),
    ModelRule(model="gemini-4", lacks_reasoning=("off",)),
    ModelRule(model="gemini-4-neon", lacks_reasoning=("minimal",)),
    ModelRule(presets=("deepseek",), ignores=("top_p",)),  # fixed at 1, or while it reasons raised to 0.95
    ModelRule(presets=("deepseek",), ignores=("temperature",), under_reasoning=(None, *_THINKING)),
    ModelRule(model="gpt-oss", lacks_reasoning=("off", "minimal", "xhigh", "max")),
    ModelRule(model=r"grok-4\.7", lacks_reasoning=("off",), rejects=("stop",)),
    ModelRule(model=r"\bgrok-", hidden_prompt_tokens=1024),
    ModelRule(model=r"\bgrok-(?!.*non-reasoning)", unbounded_output=True),
    ModelRule(presets=("xai",), model=r"^(?!.*non-reasoning)", unbounded_output=True),
    ModelRule(presets=("openrouter",), model=r"^(qwen|alibaba)/", unbounded_output=True),
    ModelRule(model=r"\bqw(en|q)[\d.]*-(max|plus|turbo|flash)", unbounded_output=True),  # only Alibaba serves these
    ModelRule(address=r"\.aliyuncs\.com\b", unbounded_output=True),
    ModelRule(
        presets=("openrouter",), model=r"^openrouter/(auto|free)", barred="stands for a changing choice of models"
    ),
    ModelRule(presets=("openrouter",), model="@preset/", barred="takes settings from outside the study"),
    ModelRule(presets=("openrouter",), model=r":online\b|^perplexity/sonar", barred=_SEARCHES),
    ModelRule(presets=(*_OPENAI, "openrouter"), model=r"-search-(preview|api)|-deep-research", barred=_SEARCHES),
    ModelRule(presets=("groq",), model=r"^(groq/)?compound", barred=_SEARCHES),
    ModelRule(address=r"//api\.perplexity\.ai\b", barred=_SEARCHES),
)


@lru_cache(maxsize=1024)
def rules_for(route: Route) -> tuple[ModelRule, ...]:
    return tuple(
        rule
        for rule in RULES
        if (not rule.presets or route.dialect in rule.presets)
        and rule.api in (None, route.api)
        and re.search(rule.model, route.model_id.lower())
        and re.search(rule.address, route.base_url.lower())
    )


def check_model_rules(route: Route, settings: Settings) -> None:
    for rule in rules_for(route):
        if rule.barred:
            raise UnsupportedSettingError(f"id: {route.model_id} {rule.barred}; name a plain model")
        if rule.under_reasoning is not None and settings.reasoning not in rule.under_reasoning:
            continue
        objections = [(name, "silently ignores it") for name in rule.ignores]
        objections += [(name, "rejects it") for name in rule.rejects]
        objections += [(name, "takes only 1") for name in rule.only_default if getattr(settings, name) != 1]
        for name, objection in objections:
            if getattr(settings, name) is not None:
                when, other_fix = (" while it reasons", ", or `reasoning: off`") if rule.under_reasoning else ("", "")
                raise UnsupportedSettingError(
                    f"{name}: {route.model_id} {objection}{when}; set `{name}: null` for this model{other_fix}"
                )
