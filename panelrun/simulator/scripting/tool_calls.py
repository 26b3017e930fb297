"""The call that a simulated model makes, in a stage that offers tools."""

import json
import math
from collections.abc import Mapping
from typing import Any

from panelrun.providers.wire import Settings, ToolCall
from panelrun.study.tool_schema import dereferenced
from panelrun.study.tools import NO_CALL, TOOL, argument_field

_DEEPEST = 8


def simulated_call(settings: Settings, drawn: Mapping[str, str], uniform: float) -> ToolCall | None:
    """`drawn` holds the declared outcomes. The rest is made up, within what the request allows."""
    choice, tools = settings.tool_choice or "auto", {tool.name: tool for tool in settings.tools}
    allowed = {"auto": [*tools, NO_CALL], "required": list(tools)}.get(choice, [choice])
    name = drawn[TOOL] if drawn.get(TOOL) in allowed else allowed[int(uniform * len(allowed))]
    if name == NO_CALL:
        return None
    schema, rest = tools[name].parameters, uniform * len(allowed) % 1
    arguments = _made_up(schema, schema, rest, 0)
    for argument, own in schema.get("properties", {}).items():
        if (text := drawn.get(argument_field(argument))) is not None:
            arguments[argument] = _typed(text, dereferenced(own, schema))
    return ToolCall(name, arguments)


def _kind(schema: Mapping[str, Any]) -> str:
    written = schema.get("type", "string")
    return written if isinstance(written, str) else next((kind for kind in written if kind != "null"), "null")


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    try:
        return text if _kind(schema) == "string" else json.loads(text)
    except ValueError:
        return text


def _made_up(schema: Mapping[str, Any], root: Mapping[str, Any], uniform: float, depth: int) -> Any:
    def inner(own: Any, at: int) -> Any:
        return _made_up(dereferenced(own, root), root, uniform * 97 ** (at % 4 + 1) % 1, depth + 1)

    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return values[int(uniform * len(values))]
    if depth > _DEEPEST:
        return None
    if "type" not in schema and (options := schema.get("anyOf") or schema.get("oneOf")):
        return inner(options[0], 0)
    match _kind(schema):
        case "object":
            properties = schema.get("properties", {})
            return {name: inner(properties.get(name), at) for at, name in enumerate(schema.get("required", ()))}
        case "array":
            return [inner(schema.get("items"), at) for at in range(min(schema.get("minItems", 0), 100))]
        case "integer" | "number" as kind:
            low, high = (schema.get(f"{end}imum", schema.get(f"exclusive{end.title()}imum")) for end in ("min", "max"))
            low = low if low is not None else min(0, (high or 0) - 10)
            value = low + ((low + 10 if high is None else high) - low) * (0.1 + 0.8 * uniform)
            return (
                round(value, 6) if kind == "number" else max(round(value), math.floor(low) + ("minimum" not in schema))
            )
        case "string":
            return "simulated"[: schema.get("maxLength")].ljust(min(schema.get("minLength", 0), 10_000), ".")
        case kind:
            return uniform < 0.5 if kind == "boolean" else None
