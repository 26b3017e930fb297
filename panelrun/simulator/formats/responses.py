"""OpenAI's Responses format."""

import time
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from panelrun.providers.wire import Attachment, Message, Role
from panelrun.simulator.config import Behaviour
from panelrun.simulator.exchange import REASONING_TEXT, Completion, Prompt, RejectedError, Request
from panelrun.simulator.formats import events
from panelrun.simulator.formats.base import (
    SIGNATURE,
    Json,
    TextPart,
    TopLogprobs,
    attachment_at,
    decode,
    listed_logprobs,
    read_call,
    result,
    with_results_matched,
    written_arguments,
)
from panelrun.simulator.formats.openai import Cap, OpenAI, cache_details, openai_message


class _InputText(TextPart, tag="input_text", gc=False):
    pass


class _OutputText(TextPart, tag="output_text", gc=False):
    pass


class _InputImage(msgspec.Struct, tag="input_image", gc=False):
    image_url: str

    def read(self) -> Attachment:
        return attachment_at(self.image_url)


class _InputFile(msgspec.Struct, tag="input_file", gc=False):
    filename: str
    file_data: str

    def read(self) -> Attachment:
        return attachment_at(self.file_data)


class _Item(msgspec.Struct, gc=False):
    role: Role | Literal["developer"] = "assistant"
    content: str | list[_InputText | _OutputText | _InputImage | _InputFile] = ""
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: str | list[_InputText] = ""


class _Tool(msgspec.Struct, tag="function", gc=False):
    name: str


def _messages(items: list[_Item]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        if item.type == "message":
            messages.append(openai_message(item.role, item.content))
        elif item.type == "function_call_output":
            messages.append(result(openai_message("tool", item.output).content, item.call_id))
        elif item.type == "function_call":
            said = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            call = read_call(item.name, item.arguments, item.call_id)
            messages.append(replace(said, tool_calls=(*said.tool_calls, call)))
        elif item.encrypted_content != SIGNATURE:
            raise RejectedError("bad_request", "A reasoning item was not stored, and lacks its encrypted content.")
    return with_results_matched(messages)


class _ResponsesBody(msgspec.Struct, gc=False):
    model: str
    input: str | Annotated[list[_Item], msgspec.Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Cap | None = None
    tools: tuple[_Tool, ...] = ()
    include: tuple[str, ...] = ()
    top_logprobs: TopLogprobs = 0
    stream: bool = False


_RESPONSES_BODY = msgspec.json.Decoder(_ResponsesBody)


class Responses(OpenAI):
    answer_key = "output"

    def read(self, request: Request) -> Prompt:
        body = decode(_RESPONSES_BODY, request.body)
        messages = [Message("user", body.input)] if isinstance(body.input, str) else _messages(body.input)
        if body.instructions is not None:
            messages.insert(0, Message("system", body.instructions))
        listed = body.top_logprobs if "message.output_text.logprobs" in body.include else None
        return Prompt(
            body.model, messages, body.max_output_tokens, listed, has_tools=bool(body.tools), stream=body.stream
        )

    def reply(self, completion: Completion, behaviour: Behaviour) -> Json:
        truncated = completion.finish == "truncated"
        status = "incomplete" if truncated else "completed"
        part: Json = {"type": "output_text", "text": completion.text, "annotations": []}
        if completion.logprobs is not None:
            part["logprobs"] = listed_logprobs(completion.logprobs)
        if completion.finish == "refused":
            part = {"type": "refusal", "refusal": completion.text}
        output: list[Json] = [
            {"id": f"msg_{completion.id}", "type": "message", "role": "assistant", "status": status, "content": [part]}
        ]
        if completion.tool_calls and not completion.text:
            output.clear()
        for call in completion.tool_calls:
            called = {"call_id": call.id, "name": call.name, "arguments": written_arguments(call)}
            output.append({"id": f"fc_{call.id}", "type": "function_call", "status": status, **called})
        if completion.reasoning_tokens:
            summary = [{"type": "summary_text", "text": REASONING_TEXT}]
            output.insert(
                0,
                {"id": f"rs_{completion.id}", "type": "reasoning", "summary": summary, "encrypted_content": SIGNATURE},
            )
        return {
            "id": completion.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": completion.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": completion.input_tokens,
                "input_tokens_details": cache_details(completion),
                "output_tokens": completion.output_tokens,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": completion.input_tokens + completion.output_tokens,
            },
        }

    def events(self, reply: Json, prompt: Prompt) -> list[bytes]:
        return list(map(events.named, events.responses_events(reply)))

    def error_event(self, error: Json) -> bytes:
        return events.named(error["error"] | {"type": "error", "sequence_number": 0})

    def set_unknown_finish(self, reply: Json) -> None:
        reply.update(status="incomplete", incomplete_details={"reason": "newly_invented"})


RESPONSES = Responses()
