"""Anthropic's message batches: the requests go inline, and a batch carries no label of the sender's."""

from typing import Annotated

import msgspec

from panelrun.simulator.batches.queue import DAY, Batch, BatchApi, Line, json_lines, line_request
from panelrun.simulator.exchange import Handler, RejectedError, Request, Response, json_response
from panelrun.simulator.formats.anthropic import ANTHROPIC
from panelrun.simulator.formats.base import Json, decode, rfc3339


class _InputLine(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class _Creation(msgspec.Struct):
    requests: list[_InputLine]


_CREATION = msgspec.json.Decoder(_Creation)
_FAILURE = ANTHROPIC.error("server_error", "The batch failed.")[1]


class AnthropicBatches(BatchApi):
    def routes(self) -> dict[str, Handler]:
        return {
            "POST .*/messages/batches": self._create,
            "GET .*/messages/batches": lambda request: json_response(self.listing(request, "after_id")),
            "GET .*/messages/batches/([^/]+)": self.show,
            "GET .*/messages/batches/([^/]+)/results": self._results,
        }

    def _create(self, request: Request) -> Response:
        self.queue.check_size(len(request.body))
        written = decode(_CREATION, request.body).requests
        lines = [Line(line.custom_id, line_request(request, "/v1/messages", line.params)) for line in written]
        batch_id = f"msgbatch_{self.new_id()}"
        batch = Batch(batch_id, ANTHROPIC, lines, {"results_url": f"{request.origin}{request.path}/{batch_id}/results"})
        return self.accept(batch)

    def _results(self, _: Request, batch_id: str) -> Response:
        batch = self.batch(batch_id)
        if batch.state == "running":
            raise RejectedError("not_found", f"Batch {batch_id} has no results yet.")
        rows = [{"custom_id": line.custom_id, "result": _result(batch, line)} for line in batch.lines]
        return Response(200, json_lines(rows), {"content-type": "application/x-jsonl"})

    def describe(self, batch: Batch) -> Json:
        total, ended = len(batch.lines), batch.ended_at
        errored = total if batch.state == "failed" else batch.errors
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": {
                "processing": 0 if ended else total,
                "succeeded": batch.successes,
                "errored": errored,
                "canceled": 0,
                "expired": total - batch.successes - errored if ended else 0,
            },
            "created_at": rfc3339(batch.created_at),
            "expires_at": rfc3339(batch.created_at + DAY),
            "ended_at": rfc3339(ended) if ended else None,
            "results_url": batch.echoed["results_url"] if ended else None,
        }


def _result(batch: Batch, line: Line) -> Json:
    if line.response is None:
        return {"type": "errored", "error": _FAILURE} if batch.state == "failed" else {"type": "expired"}
    body = msgspec.Raw(line.response.body)
    return {"type": "succeeded", "message": body} if line.succeeded else {"type": "errored", "error": body}
