"""Puts a stored stream together as the reply that the same call would have had unstreamed.

Each API's function takes the events and gives that reply's JSON, or None if the stream lacks its end.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec

from panelrun.providers.lenient_json import dig, read_json

Json = dict[str, Any]

_SERVER_SENT = re.compile(rb"(\xef\xbb\xbf)?\s*(:|(data|event|id|retry):)")
_JSON_LINES = re.compile(rb"\s*\{.*\}\r?\n\s*\{")
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_DONE: Json = {"type": "[DONE]"}
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ANTHROPIC_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


def is_stream(body: bytes) -> bool:
    return bool(_SERVER_SENT.match(body) or _JSON_LINES.match(body))


def read_events(body: bytes) -> list[Json]:
    """Of server-sent events or JSON lines. ValueError if any is unreadable but the last, which a cut may spoil."""
    lines = body.removeprefix(b"\xef\xbb\xbf").splitlines()
    events = [_event(data) for data in (_event_data(lines) if _SERVER_SENT.match(body) else lines) if data.strip()]
    if None in events[:-1]:
        raise ValueError("an event is not a JSON object")
    return [event for event in events if event is not None]


def error_in(events: Iterable[Json]) -> Any:
    for event in events:
        if error := event.get("error") or (event.get("type") == "error" and event):
            return error
    return None


def chat_reply(events: list[Json]) -> Json | None:
    reply: Json = {}
    choice: Json = {}
    deltas: list[Json] = []
    logprobs: list[Any] = []
    has_ended = False
    for event in events:
        for each in event.get("choices") or ():
            deltas.append(each.get("delta", each.get("message")) or {})
            logprobs += dig(each, "logprobs", "content") or ()
            choice |= {name: each[name] for name in ("finish_reason", "error") if each.get(name)}
        reply |= {name: value for name, value in event.items() if value and name != "usage"}
        if choice:  # a count from before the finish is not the whole
            if usage := event.get("usage") or dig(event, "x_groq", "usage"):
                reply["usage"] = usage
            has_ended = has_ended or bool(usage) or event is _DONE
    if not has_ended:
        return None
    message: Json = {name: _text(deltas, name) or None for name in ("refusal", "reasoning", "reasoning_content")}
    contents = [delta["content"] for delta in deltas if delta.get("content")]
    if any(isinstance(content, list) for content in contents):  # Mistral's chunks
        listed = (each if isinstance(each, list) else [{"type": "text", "text": each}] for each in contents)
        message["content"] = [chunk for chunks in listed for chunk in chunks]
    else:
        message["content"] = _text(deltas, "content")
    message["tool_calls"] = [_whole_call(parts) for parts in _by_call(_listed(deltas, "tool_calls"))]
    message["reasoning_details"] = [
        _whole_detail(list(parts)) for _, parts in groupby(_listed(deltas, "reasoning_details"), _detail_key)
    ]
    return reply | {"choices": [choice | {"message": message, "logprobs": logprobs}]}


def responses_reply(events: list[Json]) -> Json | None:
    """The last event holds the whole response."""
    return next((event["response"] for event in events if event.get("type") in _RESPONSE_ENDS), None)


def anthropic_reply(events: list[Json]) -> Json | None:
    message: Json = {}
    blocks: dict[int, Json] = {}
    deltas: dict[int, list[Json]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "message_start":  # whose count of output is a placeholder
                message = event["message"] | {"usage": (event["message"].get("usage") or {}) | {"output_tokens": None}}
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                deltas[event["index"]].append(event["delta"])
            case "message_delta":  # whose counts are totals so far
                message["usage"] |= {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
                message |= event["delta"]
            case "message_stop":
                for index, parts in deltas.items():
                    for name in {_ANTHROPIC_DELTAS.get(part["type"]) for part in parts}:
                        if name:
                            blocks[index][name] = _text([blocks[index], *parts], name)
                    if written := _text(parts, "partial_json"):
                        read = read_json(written.encode(errors="backslashreplace"))
                        blocks[index]["input"] = read if isinstance(read, dict) else written
                return message | {"content": list(blocks.values())}
    return None


def gemini_reply(events: list[Json]) -> Json | None:
    reply: Json = {}
    reason = None
    parts: list[Any] = []
    logprobs: dict[str, list[Any]] = {"chosenCandidates": [], "topCandidates": []}
    for event in events:
        if not reason:
            reply.pop("usageMetadata", None)  # a count from before the finish is not the whole
        reply |= event
        for candidate in event.get("candidates") or ():
            reason = candidate.get("finishReason") or reason
            parts += dig(candidate, "content", "parts") or ()
            for name, tokens in logprobs.items():
                tokens += dig(candidate, "logprobsResult", name) or ()
    if not reason and not dig(reply, "promptFeedback", "blockReason"):
        return None
    return reply | {"candidates": [{"content": {"parts": parts}, "finishReason": reason, "logprobsResult": logprobs}]}


def ollama_reply(events: list[Json]) -> Json | None:
    if not events or events[-1].get("done") is not True:
        return None
    deltas = [event.get("message") or {} for event in events]
    message = {
        "content": _text(deltas, "content"),
        "thinking": _text(deltas, "thinking"),
        "tool_calls": _listed(deltas, "tool_calls"),
    }
    return events[-1] | {"message": message, "logprobs": _listed(events, "logprobs")}


def _by_call(parts: list[Json]) -> list[list[Json]]:
    """Some servers give no `index`, or the same one to every call, and then only a new id starts a call."""
    calls: list[list[Json]] = []
    latest: dict[Any, list[Json]] = {}
    for part in parts:
        call = latest.get(index := part.get("index"))
        if call is None or part.get("id") not in (None, "", "null", call[0].get("id")):
            calls.append(call := [])
            latest[index] = call
        call.append(part)
    return calls


def _whole_call(parts: list[Json]) -> Json:
    functions = [part.get("function") or {} for part in parts]
    name = next((function["name"] for function in functions if function.get("name")), None)
    return _overlaid(parts) | {
        "id": parts[0].get("id"),
        "function": {"name": name, "arguments": _text(functions, "arguments")},
    }


def _detail_key(part: Json) -> tuple[Any, ...]:
    """OpenRouter sends the text of a block of reasoning in pieces, and an encrypted one whole."""
    return part.get("type"), part.get("index"), part.get("data")


def _whole_detail(parts: list[Json]) -> Json:
    return _overlaid(parts) | {name: text for name in ("text", "summary") if (text := _text(parts, name))}


def _overlaid(parts: list[Json]) -> Json:
    return {name: value for part in parts for name, value in part.items() if value not in (None, "")}


def _event_data(lines: list[bytes]) -> Iterable[bytes]:
    data: list[bytes] = []
    for line in (*lines, b""):
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif not line:
            yield b"\n".join(data)
            data = []
        elif not _SERVER_SENT.match(line):
            data.append(line)  # Gemini writes an error as bare JSON


def _event(data: bytes) -> Json | None:
    try:
        event = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        event = _DONE if data.strip() == b"[DONE]" else read_json(data)
    return event if isinstance(event, dict) else None


def _text(deltas: Iterable[Json], name: str) -> str:
    """An event may end between the two halves of a surrogate pair."""
    text = "".join([delta[name] for delta in deltas if delta.get(name) is not None])
    return _SPLIT_PAIR.sub(lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"), text)


def _listed(deltas: Iterable[Json], name: str) -> list[Any]:
    return [entry for delta in deltas for entry in delta.get(name) or ()]
