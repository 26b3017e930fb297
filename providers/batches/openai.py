"""OpenAI's batches, for Chat and Responses: a file of requests goes up; one of replies and one of errors come back."""

import hashlib
from collections.abc import Collection
from typing import Any

import msgspec

from panelrun.providers.batches.base import BatchApi, BatchLimits, BatchState, Search, Submission, never_ran
from panelrun.providers.faults import read_failure, status_of_error
from panelrun.providers.lenient_json import dig, inner_bytes, valid_unicode
from panelrun.providers.steps import Steps, document, rows_at, segment, text_at
from panelrun.providers.wire import Fault, RawPayload

_CALL_PATHS = {"openai-chat": "/v1/chat/completions", "openai-responses": "/v1/responses"}
_ENDED = ("completed", "failed", "expired", "cancelled")
_NEVER_RAN = {"batch_expired": "expired", "batch_cancelled": "cancelled"}
_TOKEN_FIELD = "panelrun_submission"


class OpenAIBatches(BatchApi):
    limits = BatchLimits(calls=50_000, bytes=200_000_000)

    def request_line(self, line_id: str, body: msgspec.Raw) -> dict[str, Any]:
        return {"custom_id": line_id, "method": "POST", "url": _CALL_PATHS[self.endpoint.route.api], "body": body}

    def creation(self, token: str, lines: list[dict[str, Any]]) -> Steps[tuple[str, dict[str, Any]]]:
        content_type, form = _upload_form(f"{token}.jsonl", msgspec.json.Encoder().encode_lines(lines))
        uploaded = yield from self.endpoint.post(self.endpoint.url("/files"), form, {"content-type": content_type})
        return self.endpoint.url("/batches"), {
            "input_file_id": text_at(document(uploaded), "id"),
            "endpoint": _CALL_PATHS[self.endpoint.route.api],
            "completion_window": "24h",
            "metadata": {_TOKEN_FIELD: token},
        }

    def find(self, submission: Submission, known: Collection[str] = ()) -> Steps[Search]:
        pages = yield from self.endpoint.pages_after_id("/batches", "after", 100)
        for page in pages:
            for batch in rows_at(document(page), "data"):
                if dig(batch, "metadata", _TOKEN_FIELD) == submission.token:
                    return Search(text_at(batch, "id"))
        return Search()

    def poll(self, batch_id: str) -> Steps[BatchState]:
        batch = document((yield from self.endpoint.get(self.endpoint.url(f"/batches/{segment(batch_id)}"))))
        state = text_at(batch, "status")
        files = [text_at(batch, name) for name in ("output_file_id", "error_file_id") if batch.get(name)]
        urls = tuple(self.endpoint.url(f"/files/{segment(file)}/content") for file in files)
        failure = None
        if state == "failed":
            errors = dig(batch, "errors", "data")
            failure = read_failure(self.endpoint.route, errors[0] if isinstance(errors, list) and errors else None)
        elif state in _NEVER_RAN.values() and not files:
            failure = never_ran(state)
        if failure:
            failure.billed = bool(dig(batch, "request_counts", "completed"))
        return BatchState(state, state in _ENDED, urls, failure)

    def outcome(self, fields: dict[str, Any], line: bytes) -> RawPayload | Fault:
        status = dig(fields, "response", "status_code")
        if type(status) is int:
            request_id = dig(fields, "response", "request_id")
            headers = {"x-request-id": valid_unicode(request_id)} if isinstance(request_id, str) else {}
            return RawPayload(status, headers, inner_bytes(fields, line, "response", "body"))
        error = fields.get("error")
        if why := _NEVER_RAN.get(str(dig(error, "code"))):
            return never_ran(why)
        return RawPayload(status_of_error(error) if error else 200, {}, line)


def _upload_form(filename: str, content: bytes) -> tuple[str, bytes]:
    boundary = hashlib.sha256(content).hexdigest()[:32]  # content cannot hold its own hash
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{filename}"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    )
    return f"multipart/form-data; boundary={boundary}", b"".join(
        (head.encode(), content, f"\r\n--{boundary}--\r\n".encode())
    )
