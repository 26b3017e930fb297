"""Each format's reply, taken apart into the events that stream it."""

from collections.abc import Iterator

import msgspec

from panelrun.simulator.formats.base import Json

_MOST_DELTAS = 50
DONE = b"data: [DONE]\n\n"


def data(event: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)


def named(event: Json) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), data(event))


def line(event: Json) -> bytes:
    return msgspec.json.encode(event) + b"\n"


def chat_events(reply: Json, with_usage: bool) -> Iterator[Json]:
    choice = reply["choices"][0]
    chunk = _without(reply, "choices", "usage") | {"object": "chat.completion.chunk"}

    def delta(fields: Json, **beside: object) -> Json:
        return chunk | {"choices": [{"index": 0, "delta": fields, "finish_reason": None, **beside}]}

    yield delta({"role": "assistant", "content": ""})
    for name in ("reasoning", "content", "refusal"):
        yield from (delta({name: piece}) for piece in _pieces(choice["message"].get(name)))
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        yield delta({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for piece in _pieces(call["function"]["arguments"]):
            yield delta({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield delta({}, **_without(choice, "message"))
    if with_usage and "usage" in reply:
        yield chunk | {"choices": [], "usage": reply["usage"]}


def responses_events(reply: Json) -> Iterator[Json]:
    for number, event in enumerate(_response_events(reply)):
        yield event | {"sequence_number": number}


def _response_events(reply: Json) -> Iterator[Json]:
    begun: Json = _without(reply, "usage") | {"status": "in_progress", "incomplete_details": None, "output": []}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(reply["output"]):
        is_message, place = item["type"] == "message", {"item_id": item["id"], "output_index": index}
        added = item | {"content": []} if is_message else item
        yield {"type": "response.output_item.added", "output_index": index, "item": added}
        for at, part in enumerate(item["content"] if is_message else ()):
            name, where = "text" if "text" in part else "refusal", place | {"content_index": at}
            yield {"type": "response.content_part.added", "part": part | {name: ""}, **where}
            for piece in _pieces(part[name]):
                yield {"type": f"response.{part['type']}.delta", "delta": piece, "logprobs": [], **where}
            yield {"type": "response.content_part.done", "part": part, **where}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{reply['status']}", "response": reply}


def anthropic_events(reply: Json) -> Iterator[Json]:
    ending = {name: reply[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
    usage = reply.get("usage")
    so_far = {"usage": _without(usage, "output_tokens_details") | {"output_tokens": 1}} if usage else {}
    yield {"type": "message_start", "message": reply | dict.fromkeys(ending) | {"content": []} | so_far}
    yield {"type": "ping"}
    for index, block in enumerate(reply["content"]):
        texts = [name for name in ("text", "thinking", "signature") if name in block]
        blank = block | dict.fromkeys(texts, "") | ({"input": {}} if "input" in block else {})
        yield {"type": "content_block_start", "index": index, "content_block": blank}
        for piece in _pieces(msgspec.json.encode(block["input"]).decode() if block.get("input") else None):
            delta = {"type": "input_json_delta", "partial_json": piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        for name in texts:
            for piece in [block[name]] if name == "signature" else _pieces(block[name]):
                yield {"type": "content_block_delta", "index": index, "delta": {"type": f"{name}_delta", name: piece}}
        yield {"type": "content_block_stop", "index": index}
    made = {"usage": {name: count for name, count in usage.items() if name.startswith("output")}} if usage else {}
    yield {"type": "message_delta", "delta": ending, **made}
    yield {"type": "message_stop"}


def gemini_events(reply: Json) -> Iterator[Json]:
    candidate, usage = reply["candidates"][0], reply.get("usageMetadata")
    so_far = {"usageMetadata": _without(usage, "candidatesTokenCount", "thoughtsTokenCount")} if usage else {}
    for part in candidate["content"].get("parts", ()):
        for each in [part | {"text": piece} for piece in _pieces(part["text"])] if "text" in part else [part]:
            yield reply | so_far | {"candidates": [{"content": {"role": "model", "parts": [each]}, "index": 0}]}
    yield reply | {"candidates": [candidate | {"content": {"role": "model", "parts": [{"text": ""}]}}]}


def ollama_events(reply: Json) -> Iterator[Json]:
    chunk = {"model": reply["model"], "created_at": reply["created_at"], "done": False}
    nothing = {"role": "assistant", "content": ""}
    for name in ("thinking", "content"):
        yield from (chunk | {"message": nothing | {name: piece}} for piece in _pieces(reply["message"].get(name)))
    yield from (
        chunk | {"message": nothing | {"tool_calls": [call]}} for call in reply["message"].get("tool_calls", ())
    )
    yield reply | {"message": nothing}


def _pieces(text: str | None) -> list[str]:
    size = max(4, len(text or "") // _MOST_DELTAS)
    return [text[at : at + size] for at in range(0, len(text), size)] if text else []


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
