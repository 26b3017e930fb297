"""What lies behind a row: each of its calls, with the prompt that was sent and every attempt."""

import json
from dataclasses import dataclass
from typing import Any

from panelrun.providers.wire import Message
from panelrun.readings import Reading
from panelrun.runs.calls import Attempt

# Where the wire formats keep a request's system text, and its other messages.
SYSTEM_KEYS = ("system", "instructions", "systemInstruction")
MESSAGE_KEYS = ("messages", "input", "contents")


@dataclass(frozen=True)
class Turn:
    reading: Reading
    attempts: list[Attempt]

    @property
    def request(self) -> str:
        return bytes(self.attempts[0].intent.request).decode()

    @property
    def messages(self) -> list[Message]:
        return sent_messages(self.request) if self.attempts else []


def sent_messages(request: str) -> list[Message]:
    """Read from the stored bytes, so that the page shows what was sent and not what the study would send now."""
    body = json.loads(request)
    messages = [Message("system", _text(body[key])) for key in SYSTEM_KEYS if key in body]
    for key in MESSAGE_KEYS:
        messages += [Message(each["role"], _text(each)) for each in body.get(key, ())]
    return messages


def _text(part: Any) -> str:
    if isinstance(part, dict):
        return _text([part[key] for key in ("content", "parts", "text") if key in part])
    return "".join(map(_text, part)) if isinstance(part, list) else str(part)
