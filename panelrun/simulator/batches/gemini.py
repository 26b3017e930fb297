"""Gemini's batches: inline, or from a file sent by its resumable upload. One that expires returns nothing."""

import msgspec

from panelrun.simulator.batches.queue import Batch, BatchApi, Line, json_lines, line_request
from panelrun.simulator.exchange import Handler, RejectedError, Request, Response, json_response
from panelrun.simulator.formats.base import Json, decode, rfc3339
from panelrun.simulator.formats.gemini import GEMINI

_STATES = {"running": "RUNNING", "completed": "SUCCEEDED", "expired": "EXPIRED", "failed": "FAILED"}
_INLINE_BYTES = 20_000_000
_RPC_CODES = {400: 3, 402: 8, 404: 5, 429: 8, 503: 14}  # a line's error is a google.rpc.Status, not an HTTP one
_RPC_INTERNAL = 13


class _InlineRequest(msgspec.Struct):
    request: msgspec.Raw
    metadata: Json | None = None


class _InlineRequests(msgspec.Struct):
    requests: list[_InlineRequest]


class _Input(msgspec.Struct, rename="camel"):
    file_name: str = ""
    requests: _InlineRequests | None = None


class _NewBatch(msgspec.Struct, rename="camel"):
    input_config: _Input
    display_name: str = ""


class _Creation(msgspec.Struct):
    batch: _NewBatch


class _FileLine(msgspec.Struct):
    key: str
    request: msgspec.Raw


_CREATION, _FILE_LINE = msgspec.json.Decoder(_Creation), msgspec.json.Decoder(_FileLine)


class GeminiBatches(BatchApi):
    def routes(self) -> dict[str, Handler]:
        return {
            "POST .*/upload/v1beta/files": self._start_upload,
            "GET .*/v1beta/(files/[^/]+):download": self.download,
            "POST .*/v1beta/(models/.+):batchGenerateContent": self._create,
            "GET .*/v1beta/batches": self._list,
            "GET .*/v1beta/(batches/[^/]+)": self.show,
        }

    def _start_upload(self, request: Request) -> Response:
        protocol, command = request.header(b"x-goog-upload-protocol"), request.header(b"x-goog-upload-command")
        if (protocol, command) != ("resumable", "start"):
            raise RejectedError("bad_request", "Start a resumable upload first.")
        name = f"files/{self.new_id()}"
        self.files[name] = b""
        headers = {"x-goog-upload-url": f"{request.origin}/upload/v1beta/{name}", "x-goog-upload-status": "active"}
        return Response(200, b"", headers)

    def continue_upload(self, request: Request, name: str) -> Response:
        received = self.file(name)
        if request.header(b"x-goog-upload-offset") != str(len(received)):
            raise RejectedError("bad_request", f"X-Goog-Upload-Offset must be {len(received)}.")
        self.queue.check_size(size := len(received) + len(request.body))
        self.files[name] = received + request.body
        if "finalize" not in request.header(b"x-goog-upload-command"):
            return Response(200, b"", {"x-goog-upload-status": "active"})
        file = {"name": name, "sizeBytes": str(size), "state": "ACTIVE", "source": "UPLOADED"}
        return Response(200, msgspec.json.encode({"file": file}), {"x-goog-upload-status": "final"})

    def _create(self, request: Request, model: str) -> Response:
        new = decode(_CREATION, request.body).batch
        path, batch_id = f"/v1beta/{model}:generateContent", f"batches/{self.new_id()}"
        if new.input_config.requests:
            self.queue.check_size(len(request.body))
            if len(request.body) > _INLINE_BYTES:
                raise RejectedError("bad_request", f"An inline batch may have at most {_INLINE_BYTES} bytes.")
            lines = [
                Line(_label(line.metadata, position), line_request(request, path, line.request), line.metadata)
                for position, line in enumerate(new.input_config.requests.requests)
            ]
        else:
            written = [decode(_FILE_LINE, line) for line in self.file(new.input_config.file_name).splitlines()]
            lines = [Line(line.key, line_request(request, path, line.request)) for line in written]
        batch = Batch(batch_id, GEMINI, lines, {"model": model, "displayName": new.display_name}, expires_whole=True)
        batch.from_file = not new.input_config.requests
        return self.accept(batch)

    def _list(self, request: Request) -> Response:
        rows, more = self.page(request.query.get("pageToken"), request.query.get("pageSize", "50"))
        page: Json = {"operations": rows} if rows else {}
        return json_response(page | {"nextPageToken": rows[-1]["name"]} if more and rows else page)

    def describe(self, batch: Batch) -> Json:
        metadata = batch.echoed | {
            "@type": "type.googleapis.com/google.ai.generativelanguage.v1main.GenerateContentBatch",
            "name": batch.id,
            "state": f"BATCH_STATE_{_STATES[batch.state]}",
            "createTime": rfc3339(batch.created_at),
            "updateTime": rfc3339(batch.ended_at or batch.created_at),
            "batchStats": {"requestCount": str(len(batch.lines))},
        }
        operation: Json = {"name": batch.id, "metadata": metadata}
        if batch.ended_at:
            metadata["endTime"], operation["done"] = rfc3339(batch.ended_at), True
        if batch.state == "failed":
            operation["error"] = {"code": _RPC_INTERNAL, "message": "The batch failed."}
        if batch.state == "completed":
            metadata["output"] = operation["response"] = self._output(batch)
        return operation

    def _output(self, batch: Batch) -> Json:
        if not batch.from_file:
            rows = [_result(line) | ({"metadata": line.metadata} if line.metadata else {}) for line in batch.lines]
            return {"inlinedResponses": {"inlinedResponses": rows}}
        name = batch.id.replace("batches/", "files/batch")
        self.files[name] = json_lines([{"key": line.custom_id} | _result(line) for line in batch.lines])
        return {"responsesFile": name}


def _label(metadata: Json | None, position: int) -> str:
    """An inline request has no id of its own; senders put one in its metadata."""
    return str(metadata["key"]) if metadata and "key" in metadata else str(position)


def _result(line: Line) -> Json:
    assert line.response
    if line.succeeded:
        return {"response": msgspec.Raw(line.response.body)}
    error = msgspec.json.decode(line.response.body).get("error")
    error = error if isinstance(error, dict) else {}
    status = {name: error[name] for name in ("message", "details") if name in error}
    return {"error": status | {"code": _RPC_CODES.get(line.response.status, _RPC_INTERNAL)}}
