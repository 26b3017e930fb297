"""Refuses a conversation that an endpoint would reject or silently change: its attachments, prefill and tools."""

import re
from collections.abc import Sequence

import msgspec

from panelrun.providers.lenient_json import dig
from panelrun.providers.model_rules import by_table, rules_for
from panelrun.providers.spellings import NAMED_TOOL, Prefill, Spelling
from panelrun.providers.wire import TOOL_CHOICES, Message, Reply, Route, Settings, UnsupportedSettingError

_END_OF_THOUGHT = re.compile(r".*</think>", re.DOTALL)


def check_attachments(route: Route, spelling: Spelling, message: Message, settings: Settings) -> None:
    if message.role != "user":
        raise UnsupportedSettingError("prompt: only a user message can hold an image or a PDF")
    _check_model(route, settings, "prompt", "attachments")
    for attachment in message.attachments:
        if attachment.media_type == "application/pdf":
            _check_model(route, settings, "prompt", "pdfs")
        if attachment.media_type not in spelling.media_types:
            raise UnsupportedSettingError(
                f"prompt: endpoint {route.endpoint} ({route.api}) cannot take {attachment.media_type}; "
                f"convert the file to one of {', '.join(spelling.media_types)}"
            )


def checked_prefill(route: Route, spelling: Spelling, messages: Sequence[Message], settings: Settings) -> Prefill:
    """How the route is asked to continue the last of these messages."""
    _check_model(route, settings, "prompt", "prefill")
    text = messages[-1].content
    if spelling.prefill is None:
        hint = "" if route.dialect or route.api != "openai-chat" else ", or name its `preset`, such as vllm"
        problem = f"endpoint {route.endpoint} ({route.api}) is not known to continue a prefill; remove it{hint}"
    elif len(messages) < 2 or messages[-2].role != "user":
        problem = "a prefill must follow a user message"
    elif not text.strip():
        problem = "the prefill is empty"
    elif settings.json_schema is not None:
        problem = "a `json_schema` applies from the start of a reply, so it cannot follow a prefill; remove one"
    elif settings.tools:
        problem = "a prefill would decide whether the model calls a tool; remove it, or the `tools`"
    elif "claude" not in route.model_id.lower():
        return spelling.prefill
    elif text != text.rstrip():
        problem = f"{route.model_id} rejects a prefill that ends in white space; remove that"
    elif settings.reasoning not in (None, "off") or dig(settings.extra, "thinking", "type") not in (None, "disabled"):
        problem = f"{route.model_id} rejects a prefill while it reasons; remove it, or set `reasoning: off`"
    else:
        return spelling.prefill
    raise UnsupportedSettingError(f"prompt: {problem}")


def check_tools(route: Route, spelling: Spelling, settings: Settings) -> None:
    choice, names = settings.tool_choice or "auto", [tool.name for tool in settings.tools]
    if not names:
        raise UnsupportedSettingError("tool_choice: no tools are offered; add `tools`, or set `tool_choice: null`")
    _check_model(route, settings, "tools", "tools")
    if choice not in (*TOOL_CHOICES, *names):
        raise UnsupportedSettingError(
            f"tool_choice: no tool {choice!r}; choose from {', '.join((*TOOL_CHOICES, *names))}"
        )
    if (NAMED_TOOL if choice in names else choice) not in spelling.tool_choices:
        raise UnsupportedSettingError(
            f"tool_choice: endpoint {route.endpoint} ({route.api}) would ignore {choice!r}; "
            f"it takes only {', '.join(spelling.tool_choices)}"
        )
    if choice not in ("auto", "none"):
        _check_model(route, settings, "tool_choice", "forced_tools")
        if route.api == "anthropic" and dig(settings.extra, "thinking", "type") == "enabled":
            raise UnsupportedSettingError("tool_choice: a call cannot be forced with a thinking budget; remove one")


def without_echo(reply: Reply, prefill: str) -> Reply:
    """For a server that repeats the prefill. It may trim it, and reasoning in it is no longer in the reply's text."""
    said = _END_OF_THOUGHT.sub("", prefill)
    for echo in (prefill, said, said.lstrip(), said.strip()):
        if reply.text.startswith(echo):
            return msgspec.structs.replace(reply, text=reply.text[len(echo) :])
    return reply


def _check_model(route: Route, settings: Settings, key: str, feature: str) -> None:
    for rule in rules_for(route):
        applies = rule.under_reasoning is None or settings.reasoning in rule.under_reasoning
        if applies and (why := rule.lacks.get(feature)):
            raise UnsupportedSettingError(f"{key}: {route.model_id} {why}{by_table(route) * rule.from_table}")
