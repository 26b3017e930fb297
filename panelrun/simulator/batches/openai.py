"""OpenAI's batches: a JSON Lines file goes up, and an output file and an error file come back."""

import time
from email import message_from_bytes
from typing import Literal

import msgspec

from panelrun.simulator.batches.queue import DAY, Batch, BatchApi, Line, json_lines, line_request
from panelrun.simulator.exchange import Handler, RejectedError, Request, Response, json_response
from panelrun.simulator.formats.base import Format, Json, decode
from panelrun.simulator.formats.openai import CHAT
from panelrun.simulator.formats.responses import RESPONSES

_ENDPOINTS: dict[str, Format] = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES}


class _Creation(msgspec.Struct):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: dict[str, str] | None = None


class _InputLine(msgspec.Struct):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


class _NamesModel(msgspec.Struct):
    model: str


_CREATION, _INPUT_LINE = msgspec.json.Decoder(_Creation), msgspec.json.Decoder(_InputLine)
_NAMES_MODEL = msgspec.json.Decoder(_NamesModel)


class OpenAIBatches(BatchApi):
    def routes(self) -> dict[str, Handler]:
        return {
            "POST (?:/openai)?/v1/files": self._upload,
            "GET (?:/openai)?/v1/files/([^/]+)/content": self.download,
            "POST (?:/openai)?/v1/batches": self._create,
            "GET (?:/openai)?/v1/batches": self._list,
            "GET (?:/openai)?/v1/batches/([^/]+)": self.show,
        }

    def _upload(self, request: Request) -> Response:
        form = message_from_bytes(
            b"content-type: %b\r\n\r\n%b" % (request.headers.get(b"content-type", b""), request.body)
        )
        parts = {part.get_param("name", header="content-disposition"): part for part in form.walk()}
        if "file" not in parts or "purpose" not in parts or parts["purpose"].get_payload() != "batch":
            raise RejectedError("bad_request", "Send a multipart form with `file` and `purpose=batch`.")
        content = parts["file"].get_payload(decode=True)
        assert isinstance(content, bytes)
        self.queue.check_size(len(content))
        file_id = f"file-{self.new_id()}"
        self.files[file_id] = content
        return json_response(
            {
                "id": file_id,
                "object": "file",
                "bytes": len(content),
                "created_at": int(time.time()),
                "filename": parts["file"].get_filename(""),
                "purpose": "batch",
                "status": "processed",
            }
        )

    def _create(self, request: Request) -> Response:
        creation = decode(_CREATION, request.body)
        written = [decode(_INPUT_LINE, line) for line in self.file(creation.input_file_id).splitlines()]
        if any(line.url != creation.endpoint for line in written):
            raise RejectedError("bad_request", "Each line's url must be the batch's endpoint.")
        if len({decode(_NAMES_MODEL, bytes(line.body)).model for line in written}) > 1:
            raise RejectedError("bad_request", "A batch may name only one model.")
        lines = [Line(line.custom_id, line_request(request, line.url, line.body)) for line in written]
        batch_id = f"batch_{self.new_id()}"
        batch = Batch(batch_id, _ENDPOINTS[creation.endpoint], lines, msgspec.structs.asdict(creation))
        return self.accept(batch)

    def _list(self, request: Request) -> Response:
        return json_response(self.listing(request, "after") | {"object": "list"})

    def describe(self, batch: Batch) -> Json:
        answered = batch.state in ("completed", "expired")
        if answered and "output_file_id" not in batch.echoed:
            for name, succeeded in (("output", True), ("error", False)):
                rows = [_result(batch, line) for line in batch.lines if line.succeeded == succeeded]
                file_id = batch.echoed[f"{name}_file_id"] = f"file-{batch.id}-{name}" if rows else None
                if file_id:
                    self.files[file_id] = json_lines(rows)
        description = {
            "id": batch.id,
            "object": "batch",
            "status": "in_progress" if batch.state == "running" else batch.state,
            "created_at": int(batch.created_at),
            "expires_at": int(batch.created_at) + DAY,
            "output_file_id": None,
            "error_file_id": None,
            "request_counts": {
                "total": len(batch.lines),
                "completed": batch.successes,
                "failed": len(batch.lines) - batch.successes if answered else 0,
            },
        }
        if batch.ended_at:
            description[f"{batch.state}_at"] = int(batch.ended_at)
        if batch.state == "failed":
            reason = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached.", "line": None}
            description["errors"] = {"object": "list", "data": [reason]}
        return description | batch.echoed


def _result(batch: Batch, line: Line) -> Json:
    row = {"id": f"{batch.id}_{line.custom_id}", "custom_id": line.custom_id, "response": None, "error": None}
    if line.response is None:
        return row | {"error": {"code": "batch_expired", "message": "The batch expired before this request ran."}}
    status, body, request_id = line.response.status, line.response.body, line.response.headers.get("x-request-id", "")
    return row | {"response": {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}}
