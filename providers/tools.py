"""How each API is offered tools, tells of a model's calls, and is given their results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from panelrun.providers.lenient_json import dig, valid_unicode
from panelrun.providers.wire import Reply, Tool, ToolCall

Json = dict[str, Any]

_DEEPEST_ARGUMENTS = 50
_CALL_FINISHES = ("tool_calls", "tool_use", "function_call")
_BAD_CALL_FINISHES = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")  # Gemini's


class ToolFormat(ABC):
    """One API's way with tools."""

    @abstractmethod
    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        """The fields of a request's body."""

    @abstractmethod
    def said(self, reply: Json) -> list[Json]:
        """The model's turn as the API wants it back, with its reasoning and signatures."""

    @abstractmethod
    def calls(self, said: list[Json]) -> list[tuple[Any, Any, Any]]:
        """Each one's name, arguments and id."""

    @abstractmethod
    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        """The turns that answer all the calls of one reply."""

    def result_blocks(self, turn: Json) -> list[Json]:
        """The content of one of those turns, made into blocks that can carry a breakpoint."""
        if isinstance(turn["content"], str):
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        blocks: list[Json] = turn["content"]
        return blocks

    def add_calls(self, reply: Reply, document: Json) -> None:
        """Raises TypeError, LookupError or AttributeError if the document makes no sense."""
        if reply.finish_reason in _BAD_CALL_FINISHES:
            reply.finish, reply.finish_reason = "malformed", "invalid_tool_call"
        elif reply.finish == "complete" or reply.finish_reason in _CALL_FINISHES:
            said = self.said(document)
            reply.tool_calls = tuple(_call(*found) for found in self.calls(said))
            reply.native = valid_unicode(json.dumps(said, ensure_ascii=False, separators=(",", ":")))
            if reply.tool_calls:
                reply.finish = "complete"


class ChatTools(ToolFormat):
    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        named = {"type": "function", "function": {"name": choice}}
        chosen = {"tool_choice": choice if choice in ("auto", "required", "none") else named} if choice else {}
        return {"tools": [{"type": "function", "function": tool} for tool in tools], **chosen}

    def said(self, reply: Json) -> list[Json]:
        message = reply["choices"][0]["message"]
        turn = {"role": "assistant", "content": message.get("content")}
        turn |= _present(message, "reasoning", "reasoning_content", "reasoning_details")
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = [
                {"id": call.get("id") or f"call_{at}", "type": "function", "function": call["function"]}
                | _present(call, "extra_content")  # which holds Gemini's signature
                for at, call in enumerate(calls)
            ]
        return [turn]

    def calls(self, said: list[Json]) -> list[tuple[Any, Any, Any]]:
        calls = said[0].get("tool_calls", ())
        return [(call["function"]["name"], call["function"].get("arguments"), call.get("id")) for call in calls]

    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results]


class OllamaTools(ChatTools):
    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        return super().offer(tools, None)  # it is always `auto`

    def said(self, reply: Json) -> list[Json]:
        return [{"role": "assistant"} | _present(reply["message"], "content", "thinking", "tool_calls")]

    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        return [{"role": "tool", "content": text, "tool_name": call.name} for call, text in results]


class ResponsesTools(ToolFormat):
    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        named = {"type": "function", "name": choice}
        chosen = {"tool_choice": choice if choice in ("auto", "required", "none") else named} if choice else {}
        # Unless it is told not to, this API alone makes a schema strict, and so every argument required.
        offered = [{"type": "function", **msgspec.to_builtins(tool), "strict": False} for tool in tools]
        return {"tools": offered, **chosen}

    def said(self, reply: Json) -> list[Json]:
        # Nothing is stored there, so reasoning can go back only with its content.
        kept = ("encrypted_content", "content")
        return [item for item in reply["output"] if item["type"] != "reasoning" or _present(item, *kept)]

    def calls(self, said: list[Json]) -> list[tuple[Any, Any, Any]]:
        return [(item["name"], item["arguments"], item["call_id"]) for item in said if item["type"] == "function_call"]

    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        return [{"type": "function_call_output", "call_id": call.id, "output": text} for call, text in results]

    def result_blocks(self, turn: Json) -> list[Json]:
        turn["output"] = blocks = [{"type": "input_text", "text": turn["output"]}]
        return blocks


class AnthropicTools(ToolFormat):
    _CHOICES: ClassVar = {"auto": {"type": "auto"}, "required": {"type": "any"}, "none": {"type": "none"}}

    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        chosen = {"tool_choice": self._CHOICES.get(choice, {"type": "tool", "name": choice})} if choice else {}
        return {"tools": [_declared(tool, "input_schema") for tool in tools], **chosen}

    def said(self, reply: Json) -> list[Json]:
        blocks = [block for block in reply["content"] if block["type"] != "text" or block["text"].strip()]
        return [{"role": "assistant", "content": blocks}]  # it rejects a blank text, even its own

    def calls(self, said: list[Json]) -> list[tuple[Any, Any, Any]]:
        return [(each["name"], each["input"], each["id"]) for each in said[0]["content"] if each["type"] == "tool_use"]

    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        return [{"role": "user", "content": blocks}]


class GeminiTools(ToolFormat):
    _CHOICES: ClassVar = {"auto": {"mode": "AUTO"}, "required": {"mode": "ANY"}, "none": {"mode": "NONE"}}

    def offer(self, tools: Sequence[Tool], choice: str | None) -> Json:
        fields: Json = {
            "tools": [{"functionDeclarations": [_declared(each, "parametersJsonSchema") for each in tools]}]
        }
        if choice:
            named = {"mode": "ANY", "allowedFunctionNames": [choice]}
            fields["toolConfig"] = {"functionCallingConfig": self._CHOICES.get(choice, named)}
        return fields

    def said(self, reply: Json) -> list[Json]:
        parts = dig(reply["candidates"][0], "content", "parts") or ()
        return [{"role": "model", "parts": [part for part in parts if part != {"text": ""}]}]

    def calls(self, said: list[Json]) -> list[tuple[Any, Any, Any]]:
        calls = [part["functionCall"] for part in said[0]["parts"] if "functionCall" in part]
        return [(call["name"], call.get("args"), call.get("id")) for call in calls]

    def results(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        answers = [{"name": call.name, "response": {"output": text}} for call, text in results]
        ids = [{"id": call.id} if call.id else {} for call, _ in results]
        parts = [{"functionResponse": known | answer} for known, answer in zip(ids, answers, strict=True)]
        return [{"role": "user", "parts": parts}]


def _call(name: Any, arguments: Any, call_id: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(call_id, str | None):
        raise TypeError("a call's name and id are text")
    written = arguments if isinstance(arguments, str) else json.dumps({} if arguments is None else arguments)
    try:
        read = msgspec.json.decode(written.strip() or "{}", type=Json)
        json.loads(written.strip() or "{}", object_pairs_hook=_once_each)
        is_sound = _depth(read) <= _DEEPEST_ARGUMENTS
    except (ValueError, RecursionError):
        is_sound = False
    return ToolCall(
        valid_unicode(name), read if is_sound else valid_unicode(written), call_id and valid_unicode(call_id)
    )


def _once_each(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("which of two values is meant cannot be known")


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def _declared(tool: Tool, schema_key: str) -> Json:
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, schema_key: tool.parameters}


def _present(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name)}
