"""Routes, and model-written replies in each API's shape."""

import base64
import hashlib
import json

import httpx
import msgspec

from panelrun.providers.formats import wire_format
from panelrun.providers.presets import PRESETS
from panelrun.providers.profiles import look_up
from panelrun.providers.wire import ATTACHMENT_MARK, Attachment, Message, Price, RawPayload, Route, Settings
from panelrun.simulator.formats.anthropic import ANTHROPIC
from panelrun.simulator.formats.gemini import GEMINI
from panelrun.simulator.formats.ollama import OLLAMA
from panelrun.simulator.formats.openai import CHAT
from panelrun.simulator.formats.responses import RESPONSES

APIS = ("openai-chat", "openai-responses", "anthropic", "gemini", "ollama")
SERVERS = dict(zip(APIS, (CHAT, RESPONSES, ANTHROPIC, GEMINI, OLLAMA), strict=True))
QUESTION = [Message("user", "Q")]
NOW = 1_800_000_000.0  # Fri, 15 Jan 2027 08:00:00 GMT


def route(name="openai-chat", **changes):
    """Of a bare API, or of a preset written as `@name`."""
    plain = Route(
        model="m",
        model_id="m-1",
        endpoint="lab",
        api="openai-chat",
        base_url="http://127.0.0.1:9/v1",
        price=Price(1, 2),
    )
    kind = {"dialect": name[1:], "api": PRESETS[name[1:]].api} if name.startswith("@") else {"api": name}
    made = msgspec.structs.replace(plain, **kind | changes)
    return msgspec.structs.replace(made, **{"profile": look_up(made.dialect, made.model_id)} | changes)


FILES = {
    "image/png": b"\x89PNG\r\n\x1a\n made up",
    "image/jpeg": b"\xff\xd8\xff made up",
    "image/webp": b"RIFF made up",
    "application/pdf": b"%PDF made up",
}
PNG, JPEG, WEBP, PDF = (Attachment(kind, hashlib.sha256(file).hexdigest(), len(file)) for kind, file in FILES.items())


def base64_text(attachment):
    return base64.b64encode(FILES[attachment.media_type]).decode()


def request_bytes(a_route, messages=QUESTION, **settings):
    pieces = wire_format(a_route).encode(messages, Settings(**settings)).split(ATTACHMENT_MARK)
    known = {each.sha256.encode(): base64_text(each).encode() for each in (PNG, JPEG, WEBP, PDF)}
    pieces[1::2] = [known[digest] for digest in pieces[1::2]]
    return b"".join(pieces)


def encoded(a_route, messages=QUESTION, **settings):
    return json.loads(request_bytes(a_route, messages, **{"max_tokens": 50} | settings))


def decoded(name, body, status=200, headers=None, had_tools=False):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return wire_format(route(name)).decode(RawPayload(status, headers or {}, raw, NOW, had_tools))


def reply_body(api, text="Yes", finish=..., tokens=(10, 5)):
    def reason(usual):
        return usual if finish is ... else finish

    sent, made = tokens
    return {
        "openai-chat": {
            "id": "r1",
            "model": "served",
            "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason("stop")}],
            "usage": {"prompt_tokens": sent, "completion_tokens": made},
        },
        "openai-responses": {
            "id": "r1",
            "model": "served",
            "status": "completed" if finish is ... else "incomplete",
            "incomplete_details": None if finish is ... else {"reason": finish},
            "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
            "usage": {"input_tokens": sent, "output_tokens": made},
        },
        "anthropic": {
            "id": "r1",
            "model": "served",
            "content": [{"type": "text", "text": text}],
            "stop_reason": reason("end_turn"),
            "usage": {"input_tokens": sent, "output_tokens": made},
        },
        "gemini": {
            "responseId": "r1",
            "modelVersion": "served",
            "candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": reason("STOP")}],
            "usageMetadata": {"promptTokenCount": sent, "candidatesTokenCount": made},
        },
        "ollama": {
            "model": "served",
            "message": {"role": "assistant", "content": text},
            "done": True,
            "done_reason": reason("stop"),
            "prompt_eval_count": sent,
            "eval_count": made,
        },
    }[api]


def drive(steps, send):
    try:
        request = next(steps)
        while True:
            request = steps.send(send(request))
    except StopIteration as finished:
        return finished.value


def over(client: httpx.Client):
    def send(request):
        answer = client.request(request.method, request.url, headers=request.headers, content=request.body)
        return RawPayload(answer.status_code, dict(answer.headers), answer.content)

    return send


class Script:
    """Answers each request with the next of its answers, and keeps the requests."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0)
        if isinstance(answer, RawPayload):
            return answer
        return RawPayload(200, {}, answer if isinstance(answer, bytes) else json.dumps(answer).encode())
