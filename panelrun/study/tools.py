"""The tools that a stage offers, and how a model's calls of them become the fields of its row."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from panelrun.errors import InputError
from panelrun.providers.wire import Reply, Settings, Tool, ToolCall
from panelrun.study.parsers.patterns import TIMED_OUT
from panelrun.study.parsers.result import SQL_TYPES, Parsed, Unparseable, excerpt
from panelrun.study.parsers.schema import FieldSpec, FieldType
from panelrun.study.tool_schema import dereferenced, validator_of

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

TOOL, CALLS, NO_CALL = "tool", "tool_calls", "none"
_FIELD_TYPES: dict[str, FieldType] = {"integer": "int", "number": "float", "boolean": "bool"}


def argument_field(name: str) -> str:
    return "arg_" + re.sub(r"\W", "_", name.lower(), flags=re.ASCII)


class Tools:
    """All the tools of one stage, its overrides' too. Each of their arguments is a field."""

    def __init__(self, tools: Sequence[Tool], *, takes_first: bool) -> None:
        self._takes_first = takes_first
        self._validators: dict[int, Validator] = {}
        self.specs = {
            TOOL: FieldSpec(choices=[*dict.fromkeys(tool.name for tool in tools), NO_CALL]),
            CALLS: FieldSpec(),
        }
        for tool in tools:
            names = tool.parameters.get("properties", {})
            if len(set(map(argument_field, names))) < len(names):
                raise InputError(f"two arguments of {tool.name!r} differ only in case or signs, so would be one column")
            for name, schema in names.items():
                field, spec = argument_field(name), _field_spec(dereferenced(schema, tool.parameters))
                self.specs[field] = _either(self.specs.get(field, spec), spec)

    @cached_property
    def field_types(self) -> dict[str, str]:
        return {name: SQL_TYPES[spec.type] for name, spec in self.specs.items()}

    def problem(self, reply: Reply, settings: Settings) -> Unparseable | None:
        """Why the reply's calls are not ones that its request allowed."""
        choice = settings.tool_choice or "auto"
        if not reply.tool_calls and choice not in ("auto", "none"):
            return Unparseable("no_tool_call", f"`tool_choice` is {choice}")
        allowed = {tool.name: tool for tool in settings.tools if choice in ("auto", "required", tool.name)}
        for call in reply.tool_calls:
            if call.name not in allowed:
                return Unparseable("unknown_tool", f"{excerpt(call.name)} was not on offer")
            if problem := self._invalid(call, allowed[call.name]):
                return problem
        return None

    def read(self, reply: Reply, settings: Settings, parsed: Parsed) -> Parsed:
        """Of a reply that has no `problem`. `parsed` is of its text, which counts only if it makes no call."""
        calls = reply.tool_calls
        if not calls:
            return {**parsed, TOOL: NO_CALL, CALLS: "[]"} if isinstance(parsed, dict) else parsed
        if len(calls) > 1 and not self._takes_first:
            return Unparseable("several_tool_calls", excerpt(", ".join(call.name for call in calls)))
        first = calls[0]
        fields = {TOOL: first.name, CALLS: _json([ToolCall(call.name, call.arguments) for call in calls])}
        assert isinstance(first.arguments, dict)
        for name in next(tool for tool in settings.tools if tool.name == first.name).parameters.get("properties", ()):
            if (value := first.arguments.get(name)) is not None:
                field = argument_field(name)
                if (held := _as_cell(value, self.specs[field].type)) is None:
                    return Unparseable("invalid_arguments", f"{name} is too large for its column")
                fields[field] = held
        return fields

    def _invalid(self, call: ToolCall, tool: Tool) -> Unparseable | None:
        if isinstance(call.arguments, str):
            return Unparseable("invalid_arguments", f"not one JSON object: {excerpt(call.arguments)}")
        if (validator := self._validators.get(id(tool.parameters))) is None:
            validator = self._validators[id(tool.parameters)] = validator_of(tool.parameters)
        try:
            error = next(validator.iter_errors(call.arguments), None)
        except TimeoutError:
            return TIMED_OUT
        except (RecursionError, OverflowError):
            return Unparseable("invalid_arguments", f"{call.name}: they cannot be checked against its schema")
        if error is None:
            return None
        return Unparseable("invalid_arguments", f"{call.name}: {error.json_path}: {error.message}"[:300])


def _field_spec(schema: Mapping[str, Any]) -> FieldSpec:
    written = schema.get("type", "")
    kinds = [kind for kind in ([written] if isinstance(written, str) else written) if kind != "null"]
    if len(kinds) == 1 and (kind := _FIELD_TYPES.get(kinds[0])):
        bounds = {} if kind == "bool" else {"min": schema.get("minimum"), "max": schema.get("maximum")}
        return FieldSpec.model_construct(None, type=kind, **bounds)
    choices = [choice for choice in schema.get("enum", ()) if choice is not None]
    return FieldSpec.model_construct(choices=choices if choices and all(type(c) is str for c in choices) else None)


def _either(one: FieldSpec, other: FieldSpec) -> FieldSpec:
    """For an argument that two tools have."""
    if one == other:
        return one
    if one.choices and other.choices:
        return FieldSpec.model_construct(choices=list(dict.fromkeys([*one.choices, *other.choices])))
    kinds = {one.type, other.type}
    return FieldSpec(type=one.type if len(kinds) == 1 else "float" if kinds == {"int", "float"} else "text")


def _as_cell(value: Any, kind: FieldType) -> Any:
    if kind == "text":
        return value if isinstance(value, str) else _json(value)
    if kind == "bool":
        return value
    limit, convert = (2**63, int) if kind == "int" else (1e308, float)
    return convert(value) if abs(value) < limit else None


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
